"""Each rule of `via=` equals a model that is rewritten by hand, in value and gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exact import assert_close, assert_same_bits
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from strategies import examples

import treefreeze as tfz

KEY = jax.random.key(0)
MASKS = arrays(bool, (2, 3), fill=st.nothing())


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(model):
    leaves = jax.tree.leaves(model)
    return sum(jnp.sum(jnp.sin(x) * normal(*jnp.shape(x), seed=i)) for i, x in enumerate(leaves))


def assert_equals_by_hand(params, rest, by_hand):
    """`by_hand` builds the model from the leaves of `params`, which are first moved."""
    leaves, treedef = jax.tree.flatten(params)
    leaves = [x + normal(*x.shape, seed=9) / 4 for x in leaves]
    value, gradient = jax.jit(jax.value_and_grad(tfz.combined(loss)))(
        treedef.unflatten(leaves), rest
    )
    expected = jax.jit(jax.value_and_grad(lambda leaves: loss(by_hand(*leaves))))(leaves)
    assert_close((value, jax.tree.leaves(gradient)), expected, 1e-4)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("shape", "in_axis", "stacked", "layers", "formula"),
    [
        ((4, 3), -2, 0, np.s_[:], "ir,ro->io"),
        ((4, 3), -1, 0, np.s_[:], "ir,ro->oi"),
        ((3, 4, 2), -1, 1, np.s_[::2], "lir,lro->loi"),
        ((2, 3, 4), (0, 1), 0, np.s_[:], "ir,ro->io"),
        ((4, 2, 3), (-1, -2), 0, np.s_[:], "ir,ro->oi"),
        ((2, 2, 3, 4), 2, 2, np.s_[1:], "leir,lero->leio"),
    ],
)
def test_low_rank_adds_the_scaled_product(shape, in_axis, stacked, layers, formula):
    w = normal(*shape)
    rule = tfz.low_rank(True, 2, in_axis=in_axis, key=KEY, alpha=6, stacked=stacked)
    params, rest = tfz.split(w, trainable=tfz.index[layers], via=rule)
    assert_same_bits(tfz.combine(params, rest), w)

    def by_hand(down, up):
        return w.at[layers].add(3 * jnp.einsum(formula, down, up).reshape(w[layers].shape))

    assert_equals_by_hand(params, rest, by_hand)


def test_down_is_uniform_and_depends_on_the_name_but_not_on_what_else_trains():
    model = {name: jnp.zeros((3, 100, 8), jnp.bfloat16) for name in "ab"}
    rule = tfz.low_rank(True, 8, in_axis=1, key=KEY, stacked=1)
    both, _ = tfz.split(model, via=rule)
    last, _ = tfz.split(model, trainable=tfz.path("b") & tfz.index[-1], via=rule)
    assert both["a"].down.dtype == jnp.float32
    assert 0.099 < abs(both["a"].down).max() <= 0.1
    assert abs(both["a"].down.std() - 0.1 / np.sqrt(3)) < 0.002
    assert not np.allclose(both["a"].down, both["b"].down)
    assert_same_bits(last["b"].down, both["b"].down[-1:])


def test_vectors_under_low_rank_train_in_full_and_other_leaves_get_a_warning():
    model = {"head": jnp.ones(2), "layer": {"b": jnp.ones(2), "w": jnp.ones((2, 2))}}
    rule = tfz.low_rank("layer", 1, in_axis=0, key=jax.random.PRNGKey(0))
    assert tfz.split(model, trainable="layer", via=rule)[0]["layer"]["b"].shape == (2,)
    with pytest.warns(UserWarning, match='train in full: "head"'):
        tfz.split(model, via=rule)


@examples(10)
@given(MASKS.filter(np.any), MASKS, st.randoms(use_true_random=False))
def test_tied_elements_are_held_once_and_freeze_together(in_a, frozen_in_b, random):
    in_b = np.zeros(6, bool)
    in_b[random.sample(range(6), int(in_a.sum()))] = True
    in_b = in_b.reshape(2, 3)
    a = normal(2, 3)
    model = {"a": a, "b": normal(2, 3, seed=1).at[in_b].set(a[in_a]), "c": jnp.ones(())}
    # Blocks of other shapes may not be tied, so one side is a vector.
    flat = {**model, "b": model["b"].ravel()}
    parts = tfz.path("a") & in_a, tfz.path("b") & in_b.ravel()
    try:
        params, rest = tfz.split(
            flat, frozen=tfz.path("b") & frozen_in_b.ravel(), via=tfz.tied(*parts)
        )
    except ValueError:
        assert min(in_a.any(0).sum(), in_a.any(1).sum()) > 1
        return
    free_a, free_b = np.ones((2, 3), bool), ~in_b & ~frozen_in_b
    free_a[in_a] = ~frozen_in_b[in_b]

    def by_hand(*leaves):
        leaves = list(leaves)
        new_a = a.at[free_a].set(leaves.pop(0).ravel()) if free_a.any() else a
        b = model["b"].at[free_b].set(leaves.pop(0).ravel()) if free_b.any() else model["b"]
        return {"a": new_a, "b": b.at[in_b].set(new_a[in_a]).ravel(), "c": leaves.pop()}

    assert_equals_by_hand(params, rest, by_hand)


@pytest.mark.parametrize(
    ("specs", "free"),
    [
        ({"trainable": "b"}, 6),
        ({"trainable": tfz.path("b") & tfz.index[0]}, 3),
        ({"frozen": "b"}, 1),
        ({"trainable": ~tfz.path("b")}, 1),
        ({"trainable": tfz.is_parameter - (tfz.path("a") & tfz.index[0])}, 4),
    ],
)
def test_to_name_one_member_of_a_tie_names_all(specs, free):
    model = {"a": jnp.ones((2, 3)), "b": jnp.ones((2, 3)), "c": 1.0}
    vector, unravel = tfz.ravel(model, via=tfz.tied("b", "a"), **specs)
    moved = unravel(vector + 1)
    assert vector.size == free
    assert_same_bits(moved["a"], moved["b"])


def test_a_scalar_tie_is_one_number_and_a_tie_may_overlap_itself():
    model = {"a": jnp.ones(3), "b": 1.0}
    for rule in (
        tfz.tied("a", "b", scalar=True),
        tfz.tied(tfz.path("a") & tfz.index[0], tfz.path("a") & tfz.index[1], tfz.index[2], "b"),
    ):
        params, rest = tfz.split(model, via=rule)
        assert_equals_by_hand(params, rest, lambda x: {"a": jnp.tile(x, 3), "b": x[0]})
    chain = tfz.tied(tfz.index[1:], tfz.index[:-1])
    assert tfz.ravel(jnp.ones(50), via=chain)[1].names == ["[0]"]


def test_whole_subtrees_are_tied_without_indices():
    layer = {"b": normal(3), "w": normal(3, 3)}
    params, rest = tfz.split({"decode": layer, "encode": layer}, via=tfz.tied("encode", "decode"))
    assert not jax.tree.leaves(rest)
    assert_equals_by_hand(params, rest, lambda b, w: [b, w, b, w])


@examples(10)
@given(MASKS.filter(np.any), MASKS)
def test_mapped_elements_are_held_as_their_inverse(trained, logged):
    w = jnp.exp(normal(2, 3))
    params, rest = tfz.split(w, trainable=trained, via=tfz.mapped(logged, jnp.exp, jnp.log))
    assert_close(jax.tree.leaves(params)[0].ravel(), jnp.where(logged, jnp.log(w), w)[trained])

    def by_hand(x):
        return w.at[trained].set(jnp.where(logged[trained], jnp.exp(x.ravel()), x.ravel()))

    assert_equals_by_hand(params, rest, by_hand)


def test_a_map_of_a_whole_leaf_may_mix_elements_and_one_of_a_follower_maps_the_tie():
    w = jnp.array([0.2, 0.3, 0.5])
    via = [tfz.tied("a", "b"), tfz.mapped("b", jax.nn.softmax, jnp.log)]
    params, rest = tfz.split({"a": w, "b": w}, via=via)
    assert_equals_by_hand(params, rest, lambda x: [jax.nn.softmax(x)] * 2)


@examples(10)
@given(MASKS.filter(np.any), MASKS, MASKS)
def test_bounds_intersect_and_are_packed_like_params(trained, first, second):
    highs = np.arange(1.0, 4.0)
    via = [tfz.bounded(first, -1, highs), tfz.bounded(second, high=2)]
    params, rest = tfz.split(jnp.zeros((2, 3)), trainable=trained, via=via)
    assert jax.tree.structure(rest.bounds) == jax.tree.structure((params, params))
    low, high = jax.tree.leaves(jax.jit(lambda rest: rest.bounds)(rest))
    assert low.ravel().tolist() == np.where(first, -1, -np.inf)[trained].tolist()
    expected = np.minimum(np.where(first, highs, np.inf), np.where(second, 2, np.inf))
    assert high.ravel().tolist() == expected[trained].tolist()


def test_the_bounds_of_a_tie_are_those_that_all_members_allow():
    model = {"a": jnp.ones(2), "b": jnp.ones(3), "c": jnp.ones(2)}
    via = [
        tfz.tied("a", tfz.path("b") & tfz.index[1:], "c"),
        tfz.bounded("a", 0, 5),
        tfz.bounded("b", [-9, -1, 0.5], 4),
    ]
    low, high = tfz.ravel(model, via=via)[1].bounds
    assert (low.tolist(), high.tolist()) == ([0, 0.5, -9], [4, 4, 4])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_bounds_round_inward_and_a_value_may_start_on_one(dtype):
    w = jnp.array([0.1, 0.3], dtype)
    params, rest = tfz.split(w, via=tfz.bounded(True, 0.1, 0.3))
    low, high = (np.float64(side.astype(dtype)) for side in rest.bounds)
    eps = float(jnp.finfo(dtype).eps)
    assert 0.1 <= low[0] < 0.1 * (1 + eps)
    assert 0.3 >= high[0] > 0.3 * (1 - eps)
    assert np.float64(params).tolist() == [low[0], high[0]]
    assert tfz.combine(params + 1, rest)[0] > 1


def test_rules_leave_frozen_elements_alone():
    model = {"a": jnp.array([-1.0, 2]), "b": jnp.array([-1.0, 2])}
    via = [tfz.bounded("a", 0), tfz.mapped("b", jnp.exp, jnp.log)]
    assert_close(tfz.combine(*tfz.split(model, frozen=tfz.index[0], via=via)), model)


def lora(spec="w", rank=2, **options):
    return tfz.low_rank(spec, rank, **{"in_axis": -1, "key": KEY, **options})


@pytest.mark.parametrize(
    ("via", "message"),
    [
        (
            lambda: tfz.tied("a", "b"),
            r'"b\[1\]" starts at 5.0, but is tied to "a\[1\]"',
        ),
        (lambda: tfz.tied("a", scalar=True), r'"a\[1\]" starts at 2.0, but is tied to "a\[0\]"'),
        (lambda: tfz.tied("a", "w"), r'\(2,\) of "a" against \(4, 3\) of "w"'),
        (lambda: tfz.tied("a"), "scalar=True"),
        (lambda: tfz.bounded("b", 0, 4), r'"b\[1\]" starts at 5, outside its bounds of \[0, 4\]'),
        (lambda: tfz.bounded("a", 3, 0), r'"a\[0\]" starts at 1, outside'),
        (lambda: tfz.bounded("a", np.zeros(3)), r'does not broadcast to "a"'),
        (lambda: tfz.bounded("a", np.nan), "real numbers"),
        (lambda: tfz.bounded("n", 0), r'In bounded: path\("n"\) reaches no parameter'),
        (lambda: tfz.bounded("aa", 0), r'(?s)matches nothing.*Did you mean "a"'),
        (lambda: tfz.mapped("w", jnp.exp, jnp.log), r'"w\[0, 0\]" starts at 0.0.*-inf'),
        (lambda: tfz.mapped("a", jnp.exp, jnp.log10), r'"a\[1\]" starts at 2.0'),
        (lambda: tfz.mapped("a", jnp.exp, jnp.sum), r'"a".*keep the shape'),
        (lambda: lora(rank=0), r'"w".*`rank` must be a positive integer'),
        (lambda: lora(rank=5), r'(?s)"w", of shape \(4, 3\).*at most 3'),
        (lambda: lora(in_axis=2), r'(?s)"w".*`in_axis`.*Use -1'),
        (lambda: lora(in_axis=(0, 1)), r'"w".*some but not all'),
        (lambda: lora(key=0), r"jax.random.key\(0\)"),
        (lambda: lora(stacked=1), 'only vectors in "w"'),
        (lambda: lora(tfz.path("w") & tfz.index[:2]), r'"w".*only some elements'),
        (lambda: lora("frozen"), r'nothing that trains: it has "frozen".*`trainable`'),
        (lambda: [lora(), tfz.bounded("w", 0)], 'both reach "w"'),
        (lambda: [lora(), lora()], '(?s)both reach "w".*Stack adapters'),
        (lambda: [tfz.mapped("a", jnp.exp, jnp.log)] * 2, '(?s)both reach "a".*Compose'),
        (lambda: tfz.path("a"), "`via` takes a rule"),
    ],
)
def test_a_rule_that_does_not_fit_names_the_leaf_and_the_remedy(via, message):
    model = {"a": jnp.array([1.0, 2]), "b": jnp.array([1.0, 5]), "n": 1, "w": jnp.zeros((4, 3))}
    model["frozen"] = model["w"]
    with pytest.raises((TypeError, ValueError), match=message):
        tfz.split(model, trainable=["a", "b", "w"], via=via())


def test_unravel_packs_fills_and_compiles_once_for_any_frozen_values():
    traces = []

    @jax.jit
    def total(vector, unravel):
        traces.append(1)
        return sum(jnp.sum(leaf) for leaf in unravel(vector).values())

    frozen, via = "fixed" | (tfz.path("w") & tfz.index[0]), tfz.tied("a", "b")
    for fixed in (10.0, 20.0):
        model = {"a": 1.0, "b": 1.0, "fixed": fixed, "n": 3, "w": jnp.array([fixed, 2.0])}
        vector, unravel = tfz.ravel(model, frozen=frozen, via=via)
        assert total(vector, unravel) == 2 * fixed + 7
    assert len(traces) == 1
    assert unravel.names == ["a", "w[1]"]
    assert unravel.pack({"a": 7, "b": 8, "fixed": None, "n": 0, "w": np.arange(2)}).tolist() == [
        7,
        1,
    ]
    filled = jax.jit(unravel)(jnp.array([4.0, 5.0]), fill=0)
    assert jax.tree.map(np.ndarray.tolist, jax.tree.map(np.asarray, filled)) == {
        "a": 4,
        "b": 4,
        "fixed": 0,
        "n": 3,
        "w": [0, 5],
    }


@pytest.mark.parametrize("via", [lora(), tfz.mapped("w", jnp.exp, jnp.log)], ids=repr)
def test_pack_and_fill_refuse_a_vector_in_other_units(via):
    model = {"w": jnp.ones((2, 2))}
    vector, unravel = tfz.ravel(model, via=via)
    for use in (lambda: unravel.pack(model), lambda: unravel(vector, fill=0)):
        with pytest.raises(ValueError, match=r'"w" is under'):
            use()


@pytest.mark.parametrize("masters", [True, False])
def test_the_gradients_of_a_narrow_tie_add_up_in_float32(masters):
    model, tie = jnp.ones(1024, jnp.bfloat16), tfz.tied(True, scalar=True)
    params, rest = tfz.split(model, via=tie, masters=masters)
    assert jax.grad(tfz.combined(jnp.sum))(params, rest).values.tolist() == [1024]


@pytest.mark.parametrize("scalar", [True, False])
def test_a_wider_follower_holds_its_leaders_value_and_not_the_master(scalar):
    model = {"a": jnp.ones(2, jnp.bfloat16), "b": jnp.ones(2)}
    params, rest = tfz.split(model, via=tfz.tied("a", "b", scalar=scalar))
    assert_same_bits(tfz.combine(jax.tree.map(lambda x: x + 1e-3, params), rest), model)


def test_bounds_may_exceed_the_range_of_a_narrow_leaf():
    _, rest = tfz.split(jnp.zeros(1, jnp.float16), via=tfz.bounded(True, -1e9, 1e9))
    assert [side.item() for side in rest.bounds] == [-65504, 65504]
