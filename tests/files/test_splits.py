"""Files of `params`, which load only under the split that they were saved with."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from exact import assert_same_bits
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import treefreeze as tfz

SHAPES = {"a": (4,), "b": (4,), "big": (80, 80), "c": (4,), "stack": (3, 4, 4), "w": (4, 4)}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "params.safetensors"


def make_model(value=0.25, dtype=jnp.float32):
    return {name: jnp.full(shape, value, dtype) for name, shape in SHAPES.items()}


def lora(alpha=2, key=0, layers=slice(2)):
    rule = tfz.low_rank("stack", 1, in_axis=-1, key=jax.random.key(key), alpha=alpha, stacked=1)
    return {"trainable": tfz.path("stack") & tfz.index[layers], "via": rule}


def gain(apply, init=lambda w, key: jnp.zeros(len(w))):
    return {"trainable": "w", "via": tfz.adapted("w", init, apply)}


def scaled(scale):
    return gain(lambda w, g: w + scale * g)


def via(*rules):
    return {"trainable": ["a", "b", "c"], "via": rules}


def ratio(scale):
    return via(tfz.derived("b", lambda m: scale * m["a"] * m["big"][0, 0] + m["w"][0]))


def unit(scale):
    return via(tfz.mapped("a", lambda x: x * scale, lambda x: x / scale))


UNLIKE = {
    "alpha": (lora(), lora(alpha=4), "alpha 2.0.*alpha 4.0"),
    "layers": (lora(), lora(layers=slice(1, 3)), '"stack": the file has 32 elements'),
    "rows": (*({"trainable": tfz.path("w") & tfz.index[i]} for i in (0, 1)), '"w": the file'),
    "leaves": ({"trainable": "a"}, {"trainable": ["a", "b"]}, 'only in `rest`: "b"'),
    "tie": (via(tfz.tied("a", "c")), via(tfz.tied("b", "c")), 'tied to "a".*tied to "b"'),
    "apply": (scaled(1.0), scaled(1.05), 'another `adapted` for "w"'),
    "small scale": (scaled(1e-4), scaled(2e-4), 'another `adapted` for "w"'),
    "sign": (scaled(1.0), gain(lambda w, g: w + abs(g)), 'another `adapted` for "w"'),
    "map": (unit(1e-9), unit(2e-9), 'another `mapped` for "a"'),
    "derived": (ratio(2), ratio(3), 'another `derived` for "b"'),
}
ALIKE = {
    "key": (lora(), lora(key=1)),
    "bounds": (via(tfz.bounded("a", 0, 1)), via()),
    "derived": (ratio(2), ratio(2)),
    "rounding": (gain(lambda w, g: w * jnp.exp(g)), gain(lambda w, g: w * jnp.exp(g) * 1.0005)),
    "nan": [gain(lambda w, g: w * jnp.log(g - 1))] * 2,
    "tuple": [gain(lambda w, g: w * g[0] + g[1], lambda w, key: (w[0], w[1]))] * 2,
    "dict": [gain(lambda w, g: w * g["gain"], lambda w, key: {"gain": w[0]})] * 2,
}


@pytest.mark.sample("alpha", "rows", "tie", "apply", "derived")
@pytest.mark.parametrize("case", UNLIKE)
def test_another_split_is_refused(case, file):
    first, second, message = UNLIKE[case]
    params, rest = tfz.split(make_model(), **first)
    tfz.save(file, params, rest=rest)
    params, rest = tfz.split(make_model(), **second)
    with pytest.raises(ValueError, match=f"(?s)another split.*{message}.*same `trainable`"):
        tfz.load(file, params, rest=rest, strict=False)


@pytest.mark.sample("key", "derived", "rounding")
@pytest.mark.parametrize("case", ALIKE)
def test_the_same_meaning_loads_on_another_base(case, file):
    params, rest = tfz.split(make_model(), **ALIKE[case][0])
    tfz.save(file, saved := jax.tree.map(lambda x: x + 0.001, params), rest=rest)
    other = {"added": jnp.ones(2), **make_model(0.5, jnp.bfloat16)}
    params, rest = tfz.split(other, **ALIKE[case][1])
    assert_same_bits(tfz.load(file, params, rest=rest, require=True), {"added": None, **saved})


@pytest.mark.parametrize("changed", [None, "adapted", "derived", "mapped"])
def test_a_stored_file_is_judged_by_the_probes_that_it_holds(changed):
    rules = {"adapted": scaled, "derived": ratio, "mapped": unit}
    rules = [rule(3.0 if kind == changed else 2.0)["via"] for kind, rule in rules.items()]
    how = {"trainable": ["a", "b", "c", "w"], "via": [rules[0], *rules[1], *rules[2]]}
    params, rest = tfz.split(make_model(1.0), **how)
    stored = Path(__file__).with_name("split.safetensors")
    if changed:
        with pytest.raises(ValueError, match=f"another `{changed}`"):
            tfz.load(stored, params, rest=rest)
    else:
        assert tfz.load(stored, params, rest=rest)["a"].tolist() == [0.125] * 4


def test_rest_goes_with_params_and_on_both_sides(file):
    params, rest = tfz.split(model := make_model(), **scaled(1.0))
    with pytest.raises(ValueError, match="not the whole model"):
        tfz.save(file, model, rest=rest)
    tfz.save(file, params)
    with pytest.raises(ValueError, match="saved without `rest`"):
        tfz.load(file, params, rest=rest)
    tfz.save(file, params, rest=rest)
    with pytest.raises(ValueError, match="rest=rest"):
        tfz.load(file, params)
    with pytest.raises(TypeError, match="rename"):
        tfz.load(file, params, rest=rest, rename=str)
    assert list(tfz.load(file)) == ["w"]


@pytest.mark.sample(0)
def test_a_large_sharded_array_is_checked_on_a_smaller_one(file):
    mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))
    model = jax.device_put(
        np.ones((2048, 1024), "float32"), NamedSharding(mesh, PartitionSpec("x"))
    )
    seen = []

    def split(scale):
        def apply(w, g):
            seen.extend([] if isinstance(w, jax.core.Tracer) else [w.shape])
            return w + scale * g[:, None]

        return tfz.split(model, via=tfz.adapted(True, lambda w, key: w[:, 0], apply))

    (params, rest), (_, other) = split(1), split(2)
    seen.clear()
    tfz.save(file, params, rest=rest)
    assert tfz.load(file, params, rest=rest).sharding == params.sharding
    with pytest.raises(ValueError, match="another `adapted` for the root"):
        tfz.load(file, params, rest=other)
    assert set(seen) == {(128, 64)}


def test_a_shared_variable_is_saved_once(file):
    layer = nnx.Dict(w=nnx.Param(jnp.ones(2)))
    params, rest = tfz.split(nnx.Dict(a=layer, b=layer), via=tfz.mapped(True, jnp.exp, jnp.log))
    tfz.save(file, params, rest=rest)
    assert list(tfz.load(file)) == ["a.w"]
    assert tfz.combine(tfz.load(file, params, rest=rest), rest).b.w[...].tolist() == [1, 1]


def make_trainer(scale=1.0, share=2.0):
    def loss(model):
        return sum(jnp.sum((x * jnp.arange(x.shape[-1]) - 1) ** 2) for x in model.values())

    rules = [
        scaled(scale)["via"],
        tfz.derived("b", lambda m: share * m["w"][0]),
        tfz.mapped(
            "a", lambda x: jax.nn.softmax(jnp.append(x, 0)), lambda p: jnp.log(p[:-1] / p[-1])
        ),
        tfz.mapped("c", jnp.exp, jnp.log),
        tfz.bounded("c", high=0.3),
    ]
    options = {"trainable": ["a", "c", "w"], "frozen": tfz.path("b") & tfz.index[0], "via": rules}
    return tfz.Trainer(loss, make_model(), optax.adam(0.1), **options)


@pytest.mark.sample(0)
@pytest.mark.parametrize("whole", [True, False])
def test_a_checkpoint_goes_on_under_its_own_functions_only(whole, file):
    trainer, resumed = make_trainer(), make_trainer()
    trainer.fit(steps=3, progress=False)
    trainer.save(file, whole)
    if whole:
        loaded = tfz.load(file, {"model": make_model()}, strict=False, require=True)
        assert_same_bits(loaded["model"], trainer.model)
    resumed.restore(file)
    assert_same_bits(resumed.step(), trainer.step())
    assert_same_bits((resumed.model, resumed.params), (trainer.model, trainer.params))
    assert resumed.model["b"][0] == 0.25
    for options, kind in ({"scale": 2.0}, "adapted"), ({"share": 3.0}, "derived"):
        with pytest.raises(ValueError, match=f"another `{kind}`"):
            make_trainer(**options).restore(file)


@pytest.mark.sample(0)
def test_changes_from_before_a_reselect_are_warned_of(file):
    trainer = tfz.Trainer(lambda m: m["w"].sum(), make_model(), optax.sgd(1.0), **scaled(1.0))
    trainer.step()
    trainer.reselect(trainable="a")
    with pytest.warns(UserWarning, match='"w" was trained'):
        tfz.save(file, trainer.params, rest=trainer.rest)
    params, rest = tfz.split(make_model(), trainable="a")
    assert_same_bits(tfz.load(file, params, rest=rest), trainer.params)


def test_a_large_adapter_on_other_rows_is_refused(file):
    def split(rows):
        rule = tfz.adapted(True, lambda w, key: w[0], lambda w, g: w.at[:rows].multiply(g))
        return tfz.split(jnp.ones((1025, 1024)), via=rule)

    params, rest = split(256)
    tfz.save(file, params, rest=rest)
    with pytest.raises(ValueError, match="another `adapted`"):
        tfz.load(file, params, rest=split(512)[1])
