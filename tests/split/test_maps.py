"""Maps that change shape, mix elements, or share elements with bounds and ties."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from exact import assert_close

import treefreeze as tfz

SIMPLEX = (lambda u: jax.nn.softmax(jnp.append(u, 0)), lambda x: jnp.log(x[:-1] / x[-1]))
ORDERED = (
    lambda u: jnp.cumsum(jnp.exp(u), axis=-1),
    lambda x: jnp.log(jnp.diff(x, axis=-1, prepend=0)),
)
LOG = jnp.exp, jnp.log


def test_a_map_may_change_the_shape_of_a_whole_leaf_and_of_its_tie():
    def loss(model):
        return -jnp.log(model["p"] * model["q"]) @ counts

    counts, start = jnp.array([1.0, 2, 3, 4]), jnp.full(4, 0.25)
    model = {"p": start, "q": start, "x": 1.0}
    how = {"frozen": "x", "via": [tfz.tied("p", "q"), tfz.mapped("p", *SIMPLEX)]}
    trainer = tfz.Trainer(loss, model, tfz.groups({True: optax.sgd(0.1)}), **how)
    assert trainer.params["p"].shape == (3,)
    trainer.fit(steps=3, progress=False)
    trainer.reselect()
    trainer.fit(steps=100, progress=False)
    assert_close(trainer.model["q"], counts / 10)
    trainer.replace(model=model)
    assert_close(trainer.params["p"], jnp.zeros(3))
    summary = tfz.summary(model, **how)
    assert (summary.trainable, summary.frozen) == (3, 1)


def test_groups_cannot_divide_a_leaf_whose_map_changes_its_shape():
    optimizer = tfz.groups({tfz.index[0]: optax.sgd(1.0), True: optax.sgd(2.0)})
    with pytest.raises(tfz.SelectionError, match=r'"p", under mapped'):
        tfz.Trainer(jnp.sum, {"p": jnp.full(4, 0.25)}, optimizer, via=tfz.mapped("p", *SIMPLEX))


def test_the_methods_of_a_bijector_serve():
    bijector = distrax.Chain([distrax.ScalarAffine(1.0, 2.0), distrax.Sigmoid()])
    via = [tfz.mapped(True, bijector.forward, bijector.inverse), tfz.bounded(True, high=2.5)]
    params, rest = tfz.split(jnp.array([2.0]), via=via)
    assert_close((params, rest.bounds[1]), (jnp.zeros(1), jnp.log(jnp.array([3.0]))))


def test_a_bijector_that_recalls_its_input_does_not_hide_a_wrong_start():
    inputs = {}

    def inverse(x):
        free = SIMPLEX[1](x)
        inputs[id(free)] = free, x
        return free

    rule = tfz.mapped("p", lambda u: inputs.get(id(u), (u, SIMPLEX[0](u)))[1], inverse)
    with pytest.raises(ValueError, match=r'"p\[0\]" starts at 1'):
        tfz.split({"p": jnp.ones(4)}, via=rule)


def test_a_small_weight_may_have_the_rounding_error_of_the_large_ones():
    start = jnp.array([0.5, 0.5 - 1e-9, 1e-9])
    rule = tfz.mapped(True, lambda u: jnp.append(u, 1 - u.sum()).clip(0), lambda x: x[:-1])
    assert_close(tfz.split(start, via=rule)[0], start[:-1])


@pytest.mark.parametrize(
    "how", [{"frozen": tfz.index[1]}, {"frozen": tfz.index[3]}, {"trainable": tfz.index[::2]}]
)
@pytest.mark.parametrize("functions", [ORDERED, SIMPLEX], ids=["ordered", "simplex"])
def test_a_map_that_mixes_elements_may_not_be_cut(functions, how):
    with pytest.raises(ValueError, match=r'"w".*not elementwise'):
        tfz.split({"w": jnp.arange(1.0, 5) / 10}, via=tfz.mapped("w", *functions), **how)


def test_a_map_may_mix_a_part_that_all_trains():
    w = jnp.array([[1.0, 2], [3, 4]])
    for spec, frozen in (True, tfz.index[0]), (tfz.index[1], False):
        vector, unravel = tfz.ravel(w, frozen=frozen, via=tfz.mapped(spec, *ORDERED))
        assert_close(unravel(vector.at[-2].set(0))[1], jnp.array([1.0, 2]))


def test_a_map_of_several_scalars_points_to_derived():
    with pytest.raises(ValueError, match=r'(?s)"a".*`derived`'):
        tfz.split({"a": 0.2, "b": 0.3, "c": 0.5}, via=tfz.mapped("*", jax.nn.softmax, jnp.log))


@pytest.mark.parametrize("name", "ab")
def test_a_map_of_one_member_of_a_tie_maps_all_and_points_to_derived(name):
    via = [tfz.tied("a", "b"), tfz.mapped(name, lambda x: 2 * x, lambda x: x / 2)]
    with pytest.warns(UserWarning, match="also maps.*`derived`"):
        vector, unravel = tfz.ravel({"a": 1.0, "b": 1.0}, via=via)
    assert jax.tree.leaves(unravel(vector + 1)) == [3, 3]


def test_an_inverse_may_be_as_coarse_as_an_accelerators_logarithm():
    def log(x):
        return (jnp.log(x).view(jnp.int32) + 4030).view(jnp.float32)

    start = jnp.array([1e-20, 0.3, 2.0, 1e20])
    found = tfz.combine(*tfz.split(start, via=tfz.mapped(True, jnp.exp, log)))
    np.testing.assert_allclose(found, start, rtol=0.02)


@pytest.mark.sample("exp", "falling")
@pytest.mark.parametrize(
    ("functions", "low", "high"),
    [
        pytest.param(LOG, 0.3, 0.7, id="exp"),
        pytest.param((lambda u: jnp.exp(-u), lambda x: -jnp.log(x)), 0.1, 0.5, id="falling"),
        pytest.param((jnp.reciprocal, jnp.reciprocal), 0.5, 1e3, id="reciprocal"),
        pytest.param((jnp.square, jnp.sqrt), 0, 3, id="square"),
        pytest.param((jax.nn.sigmoid, scipy.special.logit), 0.01, 0.99, id="numpy-inverse"),
    ],
)
def test_bounds_under_a_map_are_in_the_models_units(functions, low, high):
    via = [tfz.mapped(True, *functions), tfz.bounded(tfz.index[:2], low, high)]
    loss = lambda x: x[0] - x[1]  # noqa: E731
    trainer = tfz.Trainer(loss, jnp.full(3, 0.5), optax.sign_sgd(0.2), via=via)
    trainer.fit(steps=60, progress=False)
    least, most, _ = trainer.model.tolist()
    assert low <= least <= low + 1e-6
    assert high * (1 - 1e-5) <= most <= high
    assert [side[2] for side in trainer.rest.bounds] == [-np.inf, np.inf]


@pytest.mark.parametrize(
    ("functions", "start", "high"),
    [
        ((jnp.tanh, jnp.arctanh), 0.5, 0.9999999),
        ((lambda u: 1e8 - u, lambda x: 1e8 - x), 1e8 - 64, 1e8),
        (LOG, 1e30, 1e30),
    ],
)
def test_a_limit_holds_where_rounding_makes_a_map_flat_or_steep(functions, start, high):
    via = [tfz.mapped(True, *functions), tfz.bounded(True, high=high)]
    _, unravel = tfz.ravel(start, via=via)
    [end] = (side for side in unravel.bounds if np.isfinite(side).all())
    assert high * (1 - 1e-5) <= float(unravel(end)) <= np.float32(high)


@pytest.mark.parametrize("low", [0, -1, None])
def test_a_limit_that_a_map_never_meets_is_no_bound(low):
    bounds = tfz.ravel(1.0, via=[tfz.mapped(True, *LOG), tfz.bounded(True, low, 1)])[1].bounds
    assert np.ravel(bounds).tolist() == [-np.inf, 0]


@pytest.mark.parametrize(
    ("functions", "high", "message"),
    [
        (ORDERED, 5, '"w" is bounded.*not elementwise'),
        (SIMPLEX, 5, '"w" is bounded.*not elementwise'),
        ((jnp.square, jnp.sqrt), 5, '"w" is bounded.*not monotonic'),
        (LOG, 0.5, r'"w\[1\]" starts at 0.75, outside its bounds of \[-inf, 0.5\]'),
    ],
)
def test_bounds_that_a_map_cannot_keep_are_refused(functions, high, message):
    via = [tfz.mapped("w", *functions), tfz.bounded("w", high=high)]
    with pytest.raises(ValueError, match=message):
        tfz.split({"w": jnp.array([0.25, 0.75])}, via=via)
