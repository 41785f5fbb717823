"""What `quantized` keeps, what it refuses, and how it goes through a trainer and its files."""

import gc
import pickle
import weakref

import adapters
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from adapters import from_manual, lora, normal
from exact import assert_close, assert_same_bits
from flax import nnx
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats
from strategies import examples

import treefreeze as tfz

KINDS = ["nf4", "int8"]
X = normal(5, 64)


def normal_float_levels():
    """The 16 levels from their definition in the QLoRA paper: quantiles of a normal."""
    offset = 1 - (1 / 32 + 1 / 30) / 2
    above, below = (stats.norm.ppf(np.linspace(offset, 0.5, n)[:-1]) for n in (9, 8))
    return np.sort([*above, 0, *-below]) / above[0]


def rounded(w, kind):
    """Each element's nearest level, block by block, in float64."""
    levels = normal_float_levels() if kind == "nf4" else np.arange(-127, 128) / 127
    w, blocks = np.asarray(w).astype(float), []
    for start in range(0, w.shape[-1], 64):
        block = w[..., start : start + 64]
        scale = abs(block).max(-1, keepdims=True)
        distance = abs(block[..., None] - scale[..., None] * levels)
        blocks.append(scale * levels[distance.argmin(-1)])
    return np.concatenate(blocks, -1)


def alone(w, kind="nf4"):
    return tfz.split({"b": 1.0, "w": w}, trainable="b", via=tfz.quantized("w", kind))


def bytes_in(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize("kind", KINDS)
@examples(15)
@given(
    shape=st.sampled_from([(3, 128), (2, 1), (3, 65), (2, 3, 100)]),
    size=st.sampled_from([1e-30, 1.0, 5e37]),
    seed=st.integers(0, 99),
)
@example(shape=(3, 128), size=5e37, seed=0)  # The reciprocals of these scales underflow.
def test_each_element_becomes_the_nearest_level_of_its_block(kind, shape, size, seed):
    w = normal(*shape, seed=seed) * np.float32(size)
    w[0, ..., :64] = 0
    params, rest = alone(w, kind)
    np.testing.assert_allclose(tfz.combine(params, rest)["w"], rounded(w, kind), rtol=2e-6)
    row = -(-shape[-1] // (2 if kind == "nf4" else 1)) + 4 * -(-shape[-1] // 64)
    assert bytes_in(rest) == row * np.prod(shape[:-1])


@pytest.mark.sample(2)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float64, jnp.float8_e4m3fn])
def test_the_model_gets_its_own_dtype(dtype):
    w = normal(4, 64).astype(dtype)
    found = tfz.combine(*alone(w))["w"]
    assert found.dtype == dtype
    tolerance = max(float(jnp.finfo(dtype).eps), 1e-6)
    np.testing.assert_allclose(found.astype(float), rounded(w, "nf4"), rtol=tolerance, atol=2e-3)


@pytest.mark.sample(0)
def test_a_numpy_stack_goes_to_the_device_one_layer_at_a_time():
    class Watched(np.ndarray):
        def __getitem__(self, key):
            largest.append(max((x.size for x in jax.live_arrays() if x.dtype == "f4"), default=0))
            return np.asarray(self)[key]

    gc.collect()
    largest, w = [], normal(3, 1024, 1024)
    before = max((x.size for x in jax.live_arrays()), default=0)
    found = tfz.combine(*alone(w.view(Watched), "int8"))["w"]
    assert len(largest) == 3
    assert max(largest) <= max(before, 1024 * 1024)
    assert abs(found - w).max() <= abs(w).max() / 254 * 1.001


def test_neither_a_rest_nor_a_trainer_keeps_the_leaf():
    model = {"b": jnp.ones(64), "numpy": normal(8, 64).copy(), "w": jnp.asarray(normal(64, 64))}
    options = {"trainable": ["b", "w"], "via": [lora("w"), tfz.quantized(True)]}
    kept = tfz.split(model, **options), tfz.Trainer(loss, model, optax.sgd(0.1), **options)
    leaves = [weakref.ref(model.pop(name)) for name in ("numpy", "w")]
    gc.collect()
    assert [leaf() for leaf in leaves] == [None, None]
    assert_same_bits(tfz.combine(*pickle.loads(pickle.dumps(kept[0]))), kept[1].model)


def test_tied_and_shared_tables_stay_equal_and_are_kept_once():
    table = jnp.asarray(normal(8, 64))
    rules = [tfz.tied("embed", "head"), tfz.quantized("embed")]
    params, rest = tfz.split({"b": 1.0, "embed": table, "head": table}, trainable="b", via=rules)
    assert_close(tfz.combine(params, rest)["head"], rounded(table, "nf4"))
    assert len(set(map(id, jax.tree.leaves(rest)))) == 2

    shared = nnx.Param(table)
    model = {"b": 1.0, "embed": shared, "head": shared}
    merged = tfz.combine(*tfz.split(model, trainable="b", via=tfz.quantized("head")))
    assert merged["embed"] is merged["head"]
    assert_close(merged["embed"][...], rounded(table, "nf4"))


def test_split_quantises_under_jit_and_vmap():
    stack = normal(2, 3, 70)
    found = jax.jit(jax.vmap(lambda w: tfz.combine(*alone(w))["w"]))(stack)
    assert_close(found, rounded(stack, "nf4"))


W = np.ones((4, 64), np.float32)


@pytest.mark.parametrize(
    ("w", "trainable", "via", "message"),
    [
        (W, True, tfz.quantized("w"), '"w", of which elements train'),
        (W, tfz.index[0], tfz.quantized("w"), '"w", of which elements train'),
        (W, "b", [tfz.quantized("w"), tfz.derived("w", lambda m: m["b"][0])], "are derived"),
        (W, "b", tfz.quantized(tfz.path("w") & tfz.index[0]), '"w", but not as a whole'),
        (W, "w", tfz.quantized("b"), 'no matrix in "b"'),
        (W * 1j, "b", tfz.quantized("w"), '"w", which is complex64'),
        (W, "b", [tfz.quantized("w"), tfz.quantized("w", "int8")], '"w" as "int8", and another'),
        (W * np.nan, "b", tfz.quantized("w"), '"w" cannot be quantised.*not finite'),
        (np.where(np.eye(4, 64), np.inf, W), "b", tfz.quantized("w", "int8"), "not finite"),
    ],
)
def test_a_leaf_that_cannot_be_quantised_is_named(w, trainable, via, message):
    with pytest.raises(ValueError, match=message):
        tfz.split({"b": np.ones(2), "w": w}, trainable=trainable, via=via)


def test_an_unknown_kind_is_refused():
    with pytest.raises(ValueError, match="""must be "nf4" or "int8", not 'fp4'"""):
        tfz.quantized("w", "fp4")


def test_summary_shows_the_bytes_even_of_an_abstract_model():
    model = {"b": jnp.ones(64), "w": jax.ShapeDtypeStruct((100, 64), np.float32)}
    text = repr(tfz.summary(model, trainable="w", via=[lora("w"), tfz.quantized(True)]))
    assert "low_rank(2), quantized(nf4)" in text
    assert text.count("3,600") == 2
    assert text.endswith("take 3,600 bytes in place of 25,600.")


def loss(model, x):
    return jnp.mean((jnp.tanh(x @ model["first"].T) @ model["w"].T + model["b"]) ** 2)


def base(dtype=np.float32):
    model = {"b": normal(7), "first": normal(70, 64) / 8, "w": normal(7, 70) / 8}
    return jax.tree.map(lambda x: x.astype(dtype), model)


def qlora(model=None, kind="nf4", optimizer=None):
    via = [lora("w"), tfz.quantized(True, kind)]
    optimizer = optimizer or optax.adam(0.01)
    return tfz.Trainer(loss, model or base(), optimizer, trainable=["b", "w"], via=via)


@pytest.mark.sample("lora")
@pytest.mark.parametrize("name", ["lora", "dora", "ia3"])
def test_an_adapter_trains_as_it_does_on_the_rounded_model(name):
    options = {"dora": {"rank": 2, "key": adapters.KEY}}.get(name, {})
    rule = (lora if name == "lora" else from_manual(name))("w", **options)
    optimizer = tfz.groups({"b": optax.sgd(0.1), True: optax.sgd(0.3)})
    plain = {k: rounded(x, "nf4").astype(x.dtype) if x.ndim == 2 else x for k, x in base().items()}
    found, expected = (
        tfz.Trainer(loss, model, optimizer, trainable=["b", "w"], via=via)
        for model, via in [(base(), [rule, tfz.quantized(True)]), (plain, rule)]
    )
    assert_close(*(trainer.fit([X] * 4, progress=False) for trainer in (found, expected)))
    assert_close(found.model, expected.model)
    assert found.fallbacks == {}


@pytest.mark.sample("False-float32")
@pytest.mark.default_codegen
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("whole", [True, False])
def test_a_run_resumes_bit_for_bit(tmp_path, whole, dtype):
    other = jax.tree.map(lambda x: -x, base(dtype))
    trainer, resumed = qlora(base(dtype)), qlora(other if whole else base(dtype))
    trainer.fit([X] * 2, progress=False)
    trainer.save(file := tmp_path / "run", whole)
    resumed.restore(file)
    if whole:
        saved = tfz.load(file, {"model": other}, strict=False, require=True)
        assert_close(saved["model"], trainer.model, 0)
    else:
        assert not any("first" in name for name in safetensors.numpy.load_file(file))
        with pytest.raises(ValueError, match=r'checksum differs for "first\.codes"'):
            qlora(other).restore(file)
    assert_same_bits(*(each.fit([X] * 2, progress=False) for each in (trainer, resumed)))
    assert_same_bits(resumed.model, trainer.model)


@pytest.mark.sample(0)
def test_restore_refuses_another_kind_or_dtype(tmp_path):
    qlora().save(file := tmp_path / "run")
    with pytest.raises(ValueError, match="other rules"):
        qlora(kind="int8").restore(file)
    with pytest.raises(ValueError, match=r'"first" is float32\[70, 64\].*is float16'):
        qlora(base(np.float16)).restore(file)


def test_reselect_keeps_the_codes_and_never_rounds_an_adapter_away(tmp_path):
    trainer = qlora()
    trainer.step(X)
    model, codes = trainer.model, jax.tree.leaves(trainer.rest)[0]
    trainer.reselect(trainable="w")
    assert any(leaf is codes for leaf in jax.tree.leaves(trainer.rest))
    with pytest.raises(
        ValueError, match='adapter of "w" would be merged into a leaf that is quant'
    ):
        trainer.reselect(trainable="b")
    trainer.reselect(trainable="b", via=())
    assert_same_bits(trainer.model, model)

    trainer.save(tmp_path / "run", whole=False)
    resumed = tfz.Trainer(loss, base(), optax.adam(0.01), trainable="b")
    resumed.restore(tmp_path / "run")
    assert_close(resumed.model, model, 0)


def test_replace_and_reselect_quantise_new_values(tmp_path):
    def make(**options):
        return tfz.Trainer(loss, base(), optax.sgd(0.1), trainable="b", **options)

    trainer, resumed = make(), make(via=tfz.quantized(True))
    trainer.reselect(trainable="b", via=tfz.quantized(True))
    trainer.replace(model=trainer.model | {"w": normal(7, 70, seed=3)})
    trainer.save(tmp_path / "run", whole=False)
    resumed.restore(tmp_path / "run")
    assert_close(resumed.model["first"], rounded(base()["first"], "nf4"))
    assert_close(resumed.model["w"], rounded(normal(7, 70, seed=3), "nf4"))


def test_save_peft_exports_the_factors_and_expands_a_module_that_goes_whole(tmp_path):
    model, up = adapters.llama(head=False), f"{adapters.Q1}.weight"
    trainable = [f"{adapters.Q0}.weight", f"{adapters.Q1}.bias"]
    params, rest = adapters.moved(model, trainable, [lora(trainable[0]), tfz.quantized(True)])
    tfz.save_peft(tmp_path, params, rest)
    config, tensors = adapters.read(tmp_path)
    factors = params[trainable[0]]
    assert_close(adapters.product(tensors, adapters.Q0), (factors.down @ factors.up).T)
    assert config["modules_to_save"] == [adapters.Q1]
    assert_close(tensors[up], rounded(model[up], "nf4"))


def test_ravel_and_derived_see_the_expanded_values():
    model = {"b": 2.0, "total": 0.0, "w": normal(4, 64)}
    rules = [tfz.quantized("w"), tfz.derived("total", lambda m: m["b"] * m["w"].sum())]
    vector, unravel = tfz.ravel(model, trainable="b", via=rules)
    assert_close(unravel(vector)["total"], 2 * rounded(model["w"], "nf4").sum(), 1e-4)
    assert not tfz.ravel(model, trainable="b", via=rules[0])[1](vector, fill=0)["w"].any()
