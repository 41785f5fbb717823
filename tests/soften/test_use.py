"""`soften` on whole losses, beside other transforms, and on models."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from exact import assert_close, assert_same_bits
from flax import nnx
from jax import lax
from scipy.special import expit
from soften.neighbours import GRID, TABLE

import treefreeze as tfz

TIME = jnp.arange(128.0)
PULSE = jnp.exp(-(((TIME - 40) / 8) ** 2))
WAVE = jnp.sin(jnp.arange(32) * jnp.pi / 16)
SAMPLES = np.random.default_rng(0).normal(size=1000).astype(np.float32)
ROWS, COLUMNS = np.mgrid[:24, :24].astype(np.float32)
SPOT = jnp.exp(-((ROWS - 12) ** 2 + (COLUMNS - 11) ** 2) / 30)


def echo(delay):
    def step(carry, sample):
        ring, write, read = carry
        out = sample + 0.8 * ring[read]
        return (ring.at[write].set(out), (write + 1) % 32, (read + 1) % 32), out

    return lax.scan(step, (jnp.zeros(32), 0, -jnp.round(delay).astype(int) % 32), PULSE)[1]


def echo_written_ahead(delay):
    def step(ring, t):
        out = PULSE[t] + ring[t % 32]
        return ring.at[t % 32].set(0).at[(t + delay.astype(int)) % 32].set(0.8 * out), out

    return lax.scan(step, jnp.zeros(32), jnp.arange(128))[1]


def warp(shift):
    points = jnp.round(jnp.stack([ROWS, COLUMNS], -1) + shift).astype(int).clip(0, 23)
    return SPOT[points[..., 0], points[..., 1]]


# Each is a model, its start and its truth.
FITS = {
    "roll": (lambda x: jnp.roll(PULSE, jnp.round(x).astype(int)), 2.0, 12.0),
    "gate": (lambda x: jnp.where(jnp.arange(128) < x.astype(int), PULSE, 0), 33.0, 44.5),
    "window": (lambda x: lax.dynamic_slice(PULSE, [x.astype(int)], [30]), 20.0, 27.5),
    "echo": (echo, 17.2, 20.0),
    "echo written ahead": (echo_written_ahead, 17.8, 20.5),
    "wavetable": (lambda x: WAVE[(x / 100 * TIME).astype(int) % 32], 45.0, 50.1),
    "histogram": (lambda x: jnp.histogram(SAMPLES + x / 10, 16, (-4, 4))[0], 0.0, 7.0),
    "histogram2d": (
        lambda x: jnp.histogram2d(SAMPLES + x / 10, SAMPLES[::-1], 8, [(-4, 4)] * 2)[0],
        0.0,
        7.0,
    ),
    "warp": (warp, [0.0, 0.0], [3.0, -2.0]),
    "nearest": (
        lambda x: jax.scipy.ndimage.map_coordinates(SPOT, [ROWS + x, COLUMNS], 0),
        0.0,
        3.0,
    ),
}


@pytest.mark.sample("echo", "histogram", "warp")
@pytest.mark.parametrize("name", FITS)
def test_an_unchanged_loss_is_learnt_as_the_original_judges_it(name):
    model, start, truth = FITS[name]
    start, target = jnp.asarray(start), model(jnp.asarray(truth))

    def loss(x):
        return jnp.sum((model(x) - target) ** 2)

    trainer = tfz.Trainer(tfz.soften(loss), start, optax.adam(optax.linear_schedule(0.3, 0, 200)))
    trainer.fit(steps=200, progress=False)
    assert loss(trainer.model) < 0.01 * loss(start)


def read(x):
    return TABLE[x.astype(int)]


def line(x):
    return np.interp(x, np.arange(11) + 0.5, TABLE)


def test_it_works_under_jit_and_vmap_and_by_keyword():
    x = jnp.array([1.25, 7.0])
    assert_close(jax.jit(jax.vmap(tfz.soften(read)))(x), line(x))
    assert_close(tfz.soften()(read)(x=x), line(x))
    assert_close(pickle.loads(pickle.dumps(tfz.soften(read, width=1e-3)))(1.25), TABLE[1])


def test_a_width_in_an_array_is_an_argument_of_filter_jit():
    def fun(x):
        traces.append(x)
        return jnp.round(x) ** 2

    traces, run = [], tfz.filter_jit(lambda fun: fun(3.0))
    for width in 1.0, 2.0:
        assert_close(run(tfz.soften(fun, width=jnp.array(width))), 9 + width**2 + 1 / 12)
    assert len(traces) == 1


def test_only_what_trains_is_softened():
    def fun(p, x):
        return read(jnp.stack([*p["a"], p["b"], x]) + 1)

    p, how = {"a": jnp.array([1.25, 2.25]), "b": 3.25}, {"trainable": "a", "frozen": tfz.index[0]}
    assert_close(tfz.soften(fun, **how)(p, 4.25), np.array([TABLE[2], line(3.25), *TABLE[4:6]]))
    x = jnp.array(1.25)
    assert_close(tfz.soften(lambda p, y: read(y) + p)(x, x), TABLE[1] + x)
    assert_same_bits(tfz.soften(read, frozen=True)(x), TABLE[1])


class Tap(eqx.Module):
    position: jax.Array
    gains: jax.Array
    count: int = 2

    def __call__(self):
        return sum(self.gains[i] for i in range(self.count)) * read(self.position)


def test_it_works_with_filter_grad_and_combined_on_an_equinox_model():
    model, how = (
        Tap(jnp.array(2.25), jnp.array([1.0, 2.0])),
        {"frozen": tfz.path("gains") & tfz.index[0]},
    )
    slope, loss = 3 * (TABLE[2] - TABLE[1]), tfz.soften(Tap.__call__)
    gradient = tfz.filter_jit(tfz.filter_grad(loss, **how))(model)
    assert_close([gradient.position, gradient.gains], [slope, np.array([0, line(2.25)])])
    halves = tfz.split(model, **how)
    assert_close(jax.jit(jax.grad(tfz.combined(loss)))(*halves).position, slope)
    assert_close(tfz.soften(tfz.combined(Tap.__call__))(*halves), 3 * line(2.25))


def test_an_nnx_model_keeps_what_it_changes_in_itself():
    class Counting(nnx.Module):
        def __init__(self):
            self.position, self.calls = nnx.Param(jnp.array(2.25)), nnx.Variable(jnp.int32(0))

        @tfz.soften
        def __call__(self):
            self.calls[...] += self.position[...].astype(int)
            return read(self.position[...])

    model = Counting()
    assert_close(model(), line(2.25))
    trainer = tfz.Trainer(lambda model: model(), model, optax.sgd(1.0))
    trainer.step()
    assert_same_bits(trainer.model.calls[...], jnp.array(4))
    assert_close(trainer.model.position[...], 2.25 - (TABLE[2] - TABLE[1]))


@pytest.mark.parametrize("outer", ["soften", "nan_safe"])
def test_it_works_with_nan_safe_in_either_order(outer):
    def loss(x):
        return jnp.where(x > 0, jnp.sqrt(x) + jnp.floor(x) ** 2, 0).sum()

    both = tfz.soften(tfz.nan_safe(loss)) if outer == "soften" else tfz.nan_safe(tfz.soften(loss))
    assert_close(jax.grad(both)(jnp.array([-1.0, 4.0])), np.array([0, 0.25 + 16 - 9]))


def test_a_branch_that_is_not_taken_does_not_spoil_the_gradient():
    def fun(x):
        return lax.switch(x.astype(int), [jnp.floor, lambda x: 3 * x, lambda x: jnp.sqrt(-x)], x)

    # Half of 0.5 from the first branch, and half of 3 from the second.
    assert_close(jax.value_and_grad(tfz.soften(fun))(1.0), (1.75, 2.5 + 0.5 + 1.5))


def test_a_print_runs_once_with_the_original_integer(capsys):
    def fun(x):
        def branch(i):
            jax.debug.print("at {}", i)
            return i + 1

        return lax.cond(x > 0, branch, lambda i: i, x.astype(int))

    assert_close(tfz.soften(fun)(2.25), 2.75)
    jax.effects_barrier()
    assert capsys.readouterr().out == "at 2\n"


def test_a_threshold_softens_comparisons_by_a_sigmoid():
    def fun(x):
        inside = (x > 1) & ~(x >= 3)
        return (
            jnp.where(x < 2, 1.0, 5.0) ** 2,
            inside.sum(),
            lax.cond(x[0] > 1, lambda: 4, lambda: 2),
        )

    x = np.array([1.25, 2.5], np.float32)
    above = [expit((x - edge) / 0.5) for edge in (1, 2, 3)]
    expected = (1 + 4 * above[1]) ** 2, above[0] @ (1 - above[2]), 2 + 2 * above[0][0]
    assert_close(tfz.soften(fun, threshold=0.5)(x), expected)
    assert_close(jax.jit(lambda scale: tfz.soften(fun, threshold=scale)(x))(0.5), expected)
    assert_same_bits(tfz.soften(fun)(x), fun(jnp.asarray(x)))


def test_a_threshold_leaves_the_comparisons_inside_jaxs_functions():
    def fun(x):
        return (
            x % 2 + jax.nn.elu(x) + jnp.sinc(x) + jax.scipy.stats.expon.pdf(x) + jnp.isclose(x, 0)
        )

    assert_same_bits(tfz.soften(fun, threshold=1.0)(jnp.array(0.25)), fun(jnp.array(0.25)))


def test_an_inner_soften_keeps_its_own_scale():
    def fun(x):
        return tfz.soften(lambda x: (x > 0) + jnp.round(x) ** 2, threshold=2.0)(x) + (x > 1)

    found = tfz.soften(fun, width=3.0, threshold=0.5)(0.25)
    assert_close(found, expit(0.25 / 2) + 0.25 + expit(-0.75 / 0.5))


def test_many_comparisons_or_terms_need_no_product():
    def fun(x):
        inside = True
        for each in x:
            inside &= each > 0
        return inside, sum((jnp.round(each) - 1) ** 2 for each in x) / 2

    found = tfz.soften(fun, threshold=1.0)(jnp.full(14, 2.25))
    assert_close(found, (expit(2.25) ** 14, 7 * 1.75))


@pytest.mark.parametrize(("count", "width"), [(30, None), (4, 5.0)])
def test_too_many_roundings_that_meet_name_the_line(count, width):
    def fun(x):
        return TABLE[sum(x.astype(int))]

    with pytest.raises(ValueError, match=rf"(?s)test_use.py:\d+.*{count} independent.*jnp.sum"):
        tfz.soften(fun, width=width)(jnp.ones(count))


HARD = {
    "argmax": lambda x: TABLE[jnp.argmax(x * TABLE)],
    "while": lambda x: lax.fori_loop(0, x.astype(int), lambda _, y: y + 1, 0.0),
    "gt": lambda x: jnp.where(x > 2, 1.0, 0.0),
}


@pytest.mark.parametrize("operation", HARD)
def test_what_stays_hard_is_logged_with_its_line_and_diagnose_names_it(operation, caplog):
    caplog.set_level("INFO", "treefreeze")
    fun, x = HARD[operation], jnp.array(2.75)
    assert_same_bits(tfz.soften(fun)(x), fun(x))
    [message] = caplog.messages
    assert f"`{operation}`" in message
    assert f"test_use.py:{fun.__code__.co_firstlineno}," in message
    [finding] = tfz.diagnose(tfz.soften(fun), x).findings
    assert finding.line == fun.__code__.co_firstlineno
    assert (
        "trip count" in finding.advice if operation == "while" else finding.operation == operation
    )


def test_a_custom_derivative_keeps_its_rule():
    straight = jax.custom_jvp(lambda x: jnp.round(x))
    straight.defjvps(lambda tangent, *_: 2 * tangent)
    found = jax.value_and_grad(tfz.soften(lambda x: straight(x) + jnp.floor(x)))(1.25)
    assert_close(found, (1.75, 3.0))


@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.complex64, jnp.uint8])
def test_a_table_keeps_its_dtype_unless_it_is_of_integers(dtype):
    table = jnp.arange(0, 40, 4).astype(dtype)
    found = tfz.soften(lambda x: (table[x.astype(int)], table.at[x.astype(int)].add(4)))(1.75)
    expected = jnp.array(5), jnp.arange(0, 40, 4).at[1:3].add(jnp.array([3, 1]))
    assert_same_bits(
        found, tuple(x.astype(float if dtype == jnp.uint8 else dtype) for x in expected)
    )


@pytest.mark.sample(1)
@pytest.mark.parametrize("width", [None, 1.0])
@pytest.mark.parametrize("how", ["read", "add", "set"])
def test_memory_does_not_grow_with_the_steps_times_the_length_of_a_buffer(how, width):
    def loss(delay):
        def step(ring, t):
            place = (t + (delay + t / 99).astype(int)) % len(ring)
            if how == "read":
                return ring.at[t].set(ring[place] + 1), None
            return getattr(ring.at[place], how)(ring[t] + 1), None

        return lax.scan(step, jnp.zeros(4000), jnp.arange(2000))[0].sum()

    compiled = jax.jit(jax.grad(tfz.soften(loss, width=width))).lower(2.5).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2000 * 4000 / 2


def test_a_sharded_batch_is_softened_as_on_one_device():
    def loss(x):
        return GRID[x.astype(int)[:, 0], x.astype(int)[:, 1]].sum()

    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    x = jnp.linspace(1, 6, 8).reshape(4, 2)
    gradient = jax.jit(jax.grad(tfz.soften(loss)))
    assert_close(gradient(jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))), gradient(x))


@pytest.mark.parametrize("option", ["width", "threshold"])
@pytest.mark.parametrize("scale", [-1, np.nan, np.inf, [1.0, 2.0], "wide"], ids=str)
def test_a_scale_must_be_one_number(option, scale):
    with pytest.raises(ValueError, match=f"`{option}` must be one number"):
        tfz.soften(read, **{option: scale})


def test_python_cannot_read_a_rounded_value():
    with pytest.raises(jax.errors.ConcretizationTypeError, match="soften traces the function"):
        tfz.soften(lambda x: TABLE[int(x)])(2.5)


def test_a_while_loop_that_reads_at_a_rounded_index_has_a_gradient():
    def fun(x):
        i = x.astype(int)

        def step(carry):
            return carry[0] + 1, carry[1] + TABLE[i + carry[0]]

        return lax.while_loop(lambda carry: carry[0] < 2, step, (0, 0.0))[1]

    assert_close(jax.grad(tfz.soften(fun))(2.25), TABLE[3] - TABLE[1])


@pytest.mark.sample(0)
@pytest.mark.parametrize("width", [None, 0.5])
def test_many_change_points_need_no_product(width):
    def steps(cuts):
        y = jnp.zeros(128)
        for level, cut in enumerate(cuts.astype(int), 1):
            y = jnp.where(jnp.arange(128) >= cut, level, y)
        return y

    cuts = jnp.arange(1, 16) * 8.0
    assert_close(tfz.soften(steps, width=width)(cuts)[7::8], np.minimum(np.arange(16) + 0.5, 15))


def test_a_key_that_is_made_from_a_rounding_stays_hard():
    def fun(x):
        return jax.random.normal(jax.random.fold_in(jax.random.key(0), x.astype(int)))

    assert_same_bits(tfz.soften(fun)(2.25), fun(jnp.array(2.25)))


def test_a_check_is_not_tripped_by_a_threshold():
    def fun(x):
        return read(eqx.error_if(x, x > 3, "too far"))

    assert_close(tfz.soften(fun, threshold=1.0)(2.25), line(2.25))


def test_a_search_that_vmap_transposes_is_never_misplaced():
    fun, x = (
        jax.vmap(lambda x: jnp.searchsorted(jnp.arange(5.0), x), 1),
        jnp.array([[0.5, 1.5], [2.5, 3.5]]),
    )
    assert_close(tfz.soften(fun)(x) * 1.0, np.array([[1.0, 3], [2, 4]]))


def test_it_leaks_no_tracer_and_promotes_nothing():
    def fun(x):
        rows = lax.map(lambda y: (x * y).astype(int), jnp.ones(2))
        return TABLE.at[rows].add(jnp.float32(1)) @ TABLE

    with (
        jax.checking_leaks(),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        assert_close(jax.jit(jax.grad(tfz.soften(fun)))(2.25), 2 * (TABLE[2] - TABLE[1]))


@pytest.mark.parametrize("dtype", [int, float])
def test_plain_descent_finds_where_to_overwrite(dtype):
    ramp = jnp.arange(5, dtype=dtype)
    loss = tfz.soften(lambda x: jnp.sum((ramp.at[x.astype(int)].set(2) - ramp) ** 2.0))
    assert 2 < lax.fori_loop(0, 50, lambda _, x: x - 0.1 * jax.grad(loss)(x), 4.0) < 3


@pytest.mark.sample(0)
def test_many_writes_in_turn_need_no_product():
    def fun(x):
        array = jnp.zeros(24)
        for i in x.astype(int):
            array = array.at[i].set(1)
        return array

    assert_close(tfz.soften(fun)(jnp.arange(1.0, 24, 2)), np.full(24, 0.5))


def test_a_branch_under_vmap_weighs_its_gradient_once():
    def fun(p):
        return jax.vmap(lambda k, h: lax.switch(k.astype(int), [jnp.sum, jnp.mean], h))(*p).sum()

    gradient = jax.grad(tfz.soften(fun))((jnp.ones(1), jnp.ones((1, 2))))
    assert_close(gradient, (np.array([-1.0]), np.full((1, 2), 0.75)))


def test_many_roundings_along_an_axis_are_independent():
    softened = tfz.soften(lambda x: ((i := x.astype(int)).any(), i.all(), i.max()))
    assert_close(softened(jnp.ones(6)), (1 - 0.5**6, 0.5**6, 0.5))


@pytest.mark.parametrize("table", [TABLE, jnp.arange(11)], ids=["floats", "integers"])
def test_take_fills_only_where_the_original_does(table):
    found = tfz.soften(lambda x: jnp.take(table, x.astype(int)))(jnp.array([10.75, 11.25]))
    assert_close(found, jnp.take(table, jnp.array([10, 11])) * 1.0)
    zero = tfz.soften(lambda x: jnp.take(table, x.astype(int), fill_value=0))(10.75)
    assert_close(zero, 0.75 * table[10])
