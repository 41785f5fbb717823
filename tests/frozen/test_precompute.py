"""A step on a `Precomputed` is the plain step, without its frozen work."""

import functools
import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from adapters import KEY, lora, normal
from backward import cases
from backward.cases import USES, loss_of
from exact import assert_close
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.tree_util import Partial
from strategies import examples
from trainer.sharded import make_mesh, put

import treefreeze as tfz

X, Y = normal(6, 8), normal(6)
BATCHES = [(normal(6, 8, seed=i), normal(6, seed=i)) for i in range(2)]
LAST = tfz.path("layers") & tfz.index[-2:]


def network():
    return {"first": normal(8, 8) / 3, "head": normal(8), "layers": normal(4, 8, 8) / 3}


def layer(h, w):
    return jnp.tanh(h @ w.T), None


def loss(model, x, y):
    h, _ = lax.scan(layer, jnp.sin(x @ model["first"]), model["layers"])
    return jnp.mean((h @ model["head"] - y) ** 2)


def unrolled(model, x, y):
    h = functools.reduce(lambda h, w: layer(h, w)[0], model["layers"], jnp.sin(x @ model["first"]))
    return jnp.mean((h @ model["head"] - y) ** 2)


def make(loss=loss, model=None, **options):
    options.setdefault("trainable", "head")
    return tfz.Trainer(loss, network() if model is None else model, optax.sgd(0.05), **options)


def numbers(trainer):
    arrays = filter(tfz.is_array, jax.tree.leaves((trainer.model, trainer.state)))
    return [x for x in arrays if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]


def assert_same_run(make, batches=BATCHES):
    """Train on each batch twice, with and without the cache. Returns that."""
    plain, trainer = make(), make()
    cached = [trainer.precompute(*batch) for batch in batches]
    found = [trainer.step(each) for each in cached * 2]
    assert_close(found, [plain.step(*batch) for batch in batches * 2])
    assert_close(numbers(trainer), numbers(plain))
    return cached


def steps_products(fun, params, rest, cached):
    return str(jax.make_jaxpr(tfz.combined(fun))(params, rest, cached)).count("dot_general")


PARTS = {
    "head": (tfz.path("head"), ()),
    "last layers": (LAST, ()),
    "columns": (tfz.path("first") & tfz.index[:, 2:4], ()),
    "scattered": (tfz.path("first") & tfz.mask(np.eye(8, dtype=bool)), ()),
}
RULES = {
    "lora": (LAST, lora(LAST, stacked=1)),
    "gains": (LAST, tfz.adapted(LAST, lambda w, _: jnp.ones(8), lambda w, g: g * w, stacked=1)),
    "qlora": (LAST, [lora(LAST, stacked=1), tfz.quantized("layers", "int8")]),
    "mapped": ("head", tfz.mapped("head", jnp.sinh, jnp.arcsinh)),
    "derived": ("head", tfz.derived(tfz.path("layers") & tfz.index[3], lambda m: m["first"])),
    "plain": (False, ()),
}
WRAPPERS = {"": lambda f: f, "checkpoint": jax.checkpoint, "jit": jax.jit, "nan_safe": tfz.nan_safe}


@examples(20)
@given(
    parts=st.lists(st.sampled_from(sorted(PARTS)), min_size=1, max_size=2),
    rule=st.sampled_from(sorted(RULES)),
    wrapper=st.sampled_from(sorted(WRAPPERS)),
    fun=st.sampled_from([loss, unrolled]),
)
def test_a_run_on_the_cache_is_the_plain_run(parts, rule, wrapper, fun):
    spec, via = RULES[rule]
    trainable = functools.reduce(lambda a, b: a | b, [PARTS[part][0] for part in parts]) | spec
    assert_same_run(functools.partial(make, WRAPPERS[wrapper](fun), trainable=trainable, via=via))


@pytest.mark.sample(1)
@pytest.mark.parametrize("use", USES)
def test_every_use_of_a_partly_frozen_leaf_has_the_plain_derivatives(use):
    fun, (params, rest) = loss_of(USES[use]), cases.patched(normal(*cases.SHAPE), cases.BLOCKS[0])
    cached = tfz.precompute(fun, params, rest)
    found, expected = (
        cases.quick_jit(jax.value_and_grad(tfz.combined(fun)))(params, rest, *args)
        for args in ([cached], [])
    )
    cases.assert_close(found, expected)


@pytest.mark.sample("checkpoint")
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_probe_holds_its_features_and_labels_and_multiplies_once(wrapper):
    fun, (params, rest) = WRAPPERS[wrapper](loss), tfz.split(network(), trainable="head")
    cached = tfz.precompute(fun, params, rest, X, y=Y)
    assert cached.nbytes == X.nbytes + Y.nbytes
    assert steps_products(fun, params, rest, cached) == 1
    expected = jax.hessian(lambda head: loss(network() | {"head": head}, X, Y))(params["head"])
    assert_close(jax.hessian(tfz.combined(fun))(params, rest, cached)["head"]["head"], expected)


def attention(model, ids):
    """Two layers with norms, a rotary embedding and a causal mask, and a tied table in float16."""
    table = model["table"].astype(jnp.float32)
    x, angles = table[ids[:, :-1]], jnp.arange(ids.shape[1] - 1)[:, None] * jnp.linspace(0, 1, 16)
    for w in model["layers"]:
        h = x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * w["norm"]
        q, k, v = (h @ w[name].T for name in "qkv")
        q, k = (a * jnp.cos(angles) + a[..., ::-1] * jnp.sin(angles) for a in (q, k))
        scores = jnp.where(jnp.tri(len(angles), dtype=bool), q @ k.mT, -1e9)
        x = x + jax.nn.softmax(scores) @ v
    return optax.softmax_cross_entropy(x @ table.T, jax.nn.one_hot(ids[:, 1:], 50)).mean()


@pytest.mark.sample(0)
@pytest.mark.parametrize("quantized", [(), [tfz.quantized(True)]], ids=["float", "quantized"])
def test_lora_on_the_last_layer_holds_only_its_input_and_the_labels(quantized):
    layers = [{n: normal(16, 16, seed=i) / 4 for i, n in enumerate("qkv")} for _ in range(2)]
    model = {"layers": [w | {"norm": normal(16)} for w in layers]}
    model["table"], spec = normal(50, 16).astype(np.float16), "layers.1.{q,v}"
    trainer = functools.partial(
        make, attention, model, trainable=spec, via=[lora(spec), *quantized]
    )
    [cached] = assert_same_run(trainer, [(np.arange(48, dtype=np.int32).reshape(8, 6),)])
    assert cached.nbytes == 8 * 5 * 16 * 4 + 8 * 5 * 4


def test_a_fixed_kernel_is_factorised_once_though_no_batch_is_behind_it():
    def nll(model):
        kernel = jnp.exp(-((X[:, :1] - X[:, 0]) ** 2) / model["scale"]) + jnp.eye(6)
        white = jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(kernel), Y - model["mean"])
        return white @ white

    trainer = functools.partial(make, nll, {"mean": 0.0, "scale": 2.0}, trainable="mean")
    [cached] = assert_same_run(trainer, [()])
    assert cached.nbytes == 6 * 6 * 4
    assert "exponential" not in trainer().lower(cached).as_text()


@pytest.mark.sample(0)
@pytest.mark.parametrize("given", ["data", "closure"])
def test_the_reference_pass_of_dpo_is_cached(given):
    base = jax.tree.map(jnp.asarray, network())

    def score(model, x):
        return lax.scan(layer, x @ model["first"], model["layers"])[0] @ model["head"]

    def dpo(policy, chosen, rejected, reference=base):
        margins = (score(model, chosen) - score(model, rejected) for model in (policy, reference))
        return -jax.nn.log_sigmoid(next(margins) - next(margins)).mean()

    trainer = functools.partial(make, dpo, base, trainable="first", via=lora("first"))
    [cached] = assert_same_run(trainer, [(X, X[::-1], base)[: 3 if given == "data" else 2]])
    assert cached.nbytes == 2 * X.nbytes + Y.nbytes


def test_state_and_prints_stay_in_the_step_and_a_key_in_the_batch_is_data():
    def noisy(model, state, x, key):
        h = jnp.sin(x @ model["first"]) * jax.random.bernoulli(key, 0.5, x.shape)
        jax.debug.callback(seen.append, h.sum())
        key, new = jax.random.split(state["key"])
        value = (h + jax.random.normal(new, h.shape) + state["count"]) @ model["head"]
        return value.mean(), ({"count": state["count"] + 1, "key": key}, {"h": h.mean(), "n": "a"})

    def trainer():
        return make(noisy, state={"count": 0, "key": KEY}, has_aux=True)

    seen, own, plain = [], trainer(), trainer()
    cached = own.precompute(X, KEY)
    assert not seen
    for _ in range(2):
        (value, aux), (expected, its) = own.step(cached), plain.step(X, KEY)
        assert_close((value, aux["h"]), (expected, its["h"]))
    jax.effects_barrier()
    assert (len(seen), aux["n"], own.state["count"]) == (4, "a", 2)
    assert_close(own.evaluate(noisy, own.state, cached)[0], plain.step(X, KEY)[0])
    with pytest.raises(TypeError, match="Pass the state before it"):
        own.evaluate(noisy, cached)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.trunk, self.norm = nnx.Linear(8, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.dropout, self.head = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, x, train_norm=False):
        h = jnp.sin(self.norm(self.trunk(x), use_running_average=not train_norm))
        return jnp.sin(self.head(self.dropout(h))).sum()


@pytest.mark.sample(1)
@pytest.mark.filterwarnings("ignore:The parameters of .* are frozen")
@pytest.mark.parametrize("train_norm", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit, nnx.remat], ids=["plain", "jit", "remat"])
def test_an_nnx_model_draws_new_masks_and_updates_its_statistics(wrap, train_norm):
    fun = wrap(lambda model, x: model(x, train_norm))
    [cached] = assert_same_run(lambda: make(fun, Net()), [(X,)])
    assert cached.nbytes == 6 * 4 * 4 + (2 * 4 * 4 if train_norm else 0)


@pytest.mark.sample(0)
def test_the_frozen_layers_of_an_nnx_scan_are_cached():
    def stack():
        return nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 4))

    def fun(layers, x):
        run = nnx.scan(lambda h, layer: jnp.sin(layer(h)), out_axes=nnx.Carry)
        return run(jnp.tile(x, (1, 8)), layers).sum()

    [cached] = assert_same_run(lambda: make(fun, stack(), trainable=tfz.index[-1:]), [(X[:, :1],)])
    assert cached.nbytes == X.nbytes


@pytest.mark.sample(0)
@pytest.mark.filterwarnings("ignore:The parameters of .* are frozen")
def test_statistics_that_another_step_has_moved_make_the_cache_stale():
    trainer = make(Net.__call__, Net())
    cached = trainer.precompute(X)
    trainer.step(cached)
    trainer.step(X, train_norm=True)
    with pytest.raises(ValueError, match=r'stale.*"norm.mean", "norm.var"'):
        trainer.step(cached)


@pytest.mark.sample(0)
@pytest.mark.parametrize("placed", ["model", "batch", "both"])
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_a_mesh_the_cache_is_sharded_as_its_batch_and_may_rest_on_the_host(axis_type, placed):
    mesh = make_mesh(axis_type)
    model = jax.tree.map(lambda x: put(x, None if placed == "batch" else mesh), network())
    batch = tuple(put(x, None if placed == "model" else mesh, "model") for x in (X, Y))
    trainer = functools.partial(make, model=model, trainable=LAST)
    [cached] = assert_same_run(trainer, [batch])
    rows = {x.addressable_shards[0].data.shape[0] for x in jax.tree.leaves(cached)}
    assert rows == {6 if placed == "model" else 3}
    own = trainer()
    assert_close(own.step(jax.device_get(own.precompute(*batch))), loss(network(), X, Y))


def test_like_batches_share_their_compilations_even_with_traced_numbers():
    def counted(model, x, y, weight):
        traces.append(weight)
        return weight * loss(model, x, y)

    traces, trainer = [], make(counted, trace="weight")
    cached = [trainer.precompute(X + i, Y, float(i)) for i in range(3)]
    losses = trainer.fit(cached * 2, progress=False)
    assert len(traces) == 2
    assert_close(losses[:2], np.array([0, loss(network(), X + 1, Y)]))


@pytest.mark.sample(0)
def test_a_stack_of_them_goes_through_scan_and_survives_a_refilled_buffer():
    (params, rest), buffers, cached = tfz.split(network(), trainable="head"), [X * 0, Y * 0], []
    for batch in BATCHES:
        buffers[0][:], buffers[1][:] = batch
        cached.append(tfz.precompute(loss, params, rest, *buffers))
    stack = jax.tree.map(lambda *each: jnp.stack(each), *cached)
    found = lax.map(lambda one: tfz.combined(loss)(params, rest, one), stack)
    assert_close(list(found), [loss(network(), *batch) for batch in BATCHES])


def test_a_trainer_refuses_a_stale_one_until_its_frozen_values_are_back(tmp_path):
    trainer = make(trainable=LAST)
    cached = trainer.precompute(X, Y)
    trainer.step(cached)
    trainer.save(tmp_path / "run")
    trainer.replace(model=trainer.model | {"first": -network()["first"]})
    for use in trainer.step, trainer.lower, functools.partial(trainer.evaluate, loss):
        with pytest.raises(ValueError, match=r'stale.*"first"(.|\n)*precompute\(\*batch\) again'):
            use(cached)
    trainer.restore(tmp_path / "run")
    trainer.replace(optimizer=optax.sgd(0.1))
    expected = loss(trainer.model, X, Y)
    assert_close(tfz.combined(loss)(trainer.params, trainer.rest, cached), expected)
    assert_close(trainer.step(cached), expected)
    trainer.reselect(trainable="layers")
    with pytest.raises(ValueError, match="stale"):
        trainer.step(cached)


def test_a_foreign_one_is_refused():
    def scaled(scale, model, x):
        return (scale * x @ model["first"] @ model["head"]).sum()

    (params, rest), fun = tfz.split(network(), trainable="head"), Partial(scaled, jnp.ones(8))
    cached, own = tfz.precompute(fun, params, rest, X), make(fun).precompute(X)
    other, call = Partial(scaled, jnp.zeros(8)), functools.partial(tfz.combined(fun), params, rest)
    for use, message in [
        (
            lambda: tfz.combined(loss)(params, rest, cached),
            "work of Partial, and was given to loss",
        ),
        (lambda: tfz.combined(other)(params, rest, cached), "another function of that name"),
        (lambda: make(other).step(own), "another function"),
        (lambda: make(fun).evaluate(other, own), "another function"),
        (lambda: tfz.combined(fun)(*tfz.split(network()), cached), "another selection"),
        (lambda: make(fun).step(cached), r"Make it with trainer\.precompute"),
        (lambda: call(jax.tree.map(lambda x: x[:2], cached)), "cannot be cut or cast"),
    ]:
        with pytest.raises(ValueError, match=message):
            use()
    for use in (lambda: call(cached, X)), (lambda: make(fun).step(own, X)):
        with pytest.raises(TypeError, match="pass it alone"):
            use()


def test_a_function_that_has_come_to_do_other_frozen_work_is_refused():
    def fun(model, x):
        return activations[0](x @ model["first"]) @ model["head"]

    activations, (params, rest) = [jnp.sin], tfz.split(network(), trainable="head")
    cached = tfz.precompute(fun, params, rest, X)
    activations[0] = jnp.cos
    with pytest.raises(ValueError, match="other frozen work"):
        tfz.combined(fun)(params, rest, cached)


@pytest.mark.sample(0)
def test_a_rule_with_a_closure_is_right_and_warns_that_nothing_is_cached():
    def fun(model, x):
        h = jnp.sin(x @ model["first"])
        identity, mean = jax.custom_vjp(lambda y: y), h.mean()
        identity.defvjp(lambda y: (y, None), lambda _, g: (g * mean,))
        return identity(h @ model["head"]).sum()

    with pytest.warns(UserWarning, match="Nothing is precomputed, because `custom_vjp"):
        assert_same_run(lambda: make(fun), [(X,)])


@pytest.mark.sample(0)
def test_an_equinox_state_is_carried():
    def fun(model, state, x):
        h = jnp.sin(jax.vmap(model[0])(x))
        h, state = jax.vmap(model[1], (0, None), (0, None), axis_name="b")(h, state)
        return jnp.sin(h).sum(), state

    def trainer():
        norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "b", mode="batch")
        return make(fun, [eqx.nn.Linear(8, 4, key=KEY), norm], state=state, trainable="1")

    assert_same_run(trainer, [(X,)])


def test_a_dropped_function_is_freed():
    fun = functools.partial(loss)
    tfz.precompute(fun, *tfz.split(network(), trainable="head"), X, Y)
    reference = weakref.ref(fun)
    del fun
    gc.collect()
    assert reference() is None


def test_a_function_of_a_frozen_weight_is_not_held_for_each_batch():
    def fun(model, x):
        return ((x @ model["head"]) * jnp.exp(model["wide"])[:, :6]).sum()

    params, rest = tfz.split({"head": normal(8), "wide": normal(50, 50)}, trainable="head")
    assert tfz.precompute(fun, params, rest, X).nbytes == X.nbytes


@pytest.mark.parametrize("batch", [(), (X, Y)], ids=["no batch", "two arrays"])
def test_it_passes_a_decorator_that_binds_the_signature(batch):
    fun = loss if batch else lambda model: loss(model, X, Y)
    params, rest = tfz.split(network(), trainable="head")
    cached = tfz.precompute(fun, params, rest, *batch)
    found = eqx.filter_jit(tfz.combined(fun))(params, rest, cached)
    assert_close(found, loss(network(), X, Y))


def test_a_number_in_the_function_that_cannot_be_compared_is_refused():
    fun = Partial(lambda scale, model: scale * model["head"].sum(), 2.0)
    params, rest = tfz.split(network(), trainable="head")
    cached = tfz.precompute(fun, params, rest)
    with pytest.raises(ValueError, match=r"passed through jax\.jit"):
        jax.jit(lambda fun: tfz.combined(fun)(params, rest, cached))(fun)
