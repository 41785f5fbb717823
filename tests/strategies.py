"""Random trees, and random specs that come with NumPy's answer to what they select."""

import collections
import dataclasses
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exact import random_bits
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import treefreeze as tfz

# Building a spec checks annotations, and beartype samples containers with the `random` module.
BUILDS_SPECS = pytest.mark.filterwarnings("ignore:Do not use the `random` module")

# Few shapes, because each new one costs a compilation.
SHAPES = [(), (4,), (3, 4), (2, 3, 4)]
_DTYPES = [np.float32, np.float16, jnp.bfloat16, jnp.float8_e4m3fn, np.complex64, np.int32]
_SEEDS = st.integers(0, 2**16)


def examples(count):
    """Hypothesis draws this many examples under `--full`, and otherwise a fifth of them."""
    return settings(max_examples=max(2, count * settings().max_examples // 30))


class Pair(NamedTuple):
    left: Any
    right: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    content: Any
    label: str = dataclasses.field(default="box", metadata={"static": True})


def _smooth(shape, seed):
    return jnp.asarray(np.random.default_rng(seed).uniform(0.5, 1.5, shape).astype(np.float32))


_shapes = st.sampled_from(SHAPES)
_others = st.sampled_from([3, True, "relu", jnp.tanh, None, (), {}])
smooth_arrays = st.builds(_smooth, _shapes, _SEEDS)
smooth_leaves = st.one_of(smooth_arrays, st.sampled_from([0.75, np.arange(4)]), _others)
awkward_leaves = st.one_of(
    st.builds(random_bits, _shapes, st.sampled_from(_DTYPES), _SEEDS).map(jnp.asarray),
    st.builds(random_bits, _shapes, st.sampled_from([*_DTYPES, np.float64, np.int64]), _SEEDS),
    st.sampled_from([-0.0, float("nan"), 2**70, np.zeros((0, 3)), np.array(["a", "b"])]),
    _others,
)


def trees(leaves):
    """Nested containers of many kinds. Each has a matrix at "w", so something can train."""

    def containers(children):
        named = st.dictionaries(st.sampled_from(["a", "ab", "b"]), children, max_size=3)
        return st.one_of(
            st.lists(children, max_size=3),
            named,
            named.map(collections.OrderedDict),
            st.builds(Pair, children, children),
            st.builds(Box, children),
        )

    return st.fixed_dictionaries(
        {
            "t": st.recursive(leaves, containers, max_leaves=5),
            "u": leaves,
            "w": st.builds(_smooth, st.just((3, 4)), _SEEDS),
        }
    )


def named_leaves(tree, prefix=""):
    """`(name, leaf)` in JAX's order, for the containers that `trees` builds."""
    if tree is None:
        return []
    if isinstance(tree, Box):
        items = [("content", tree.content)]
    elif isinstance(tree, Pair):
        items = tree._asdict().items()
    elif isinstance(tree, dict):
        items = sorted(tree.items()) if type(tree) is dict else tree.items()
    elif isinstance(tree, list | tuple):
        items = enumerate(tree)
    else:
        return [(prefix[:-1], tree)]
    return [pair for key, child in items for pair in named_leaves(child, f"{prefix}{key}.")]


def is_numeric_array(leaf):
    return isinstance(leaf, jax.Array | np.ndarray) and leaf.dtype.kind != "U"


def can_train(leaf):
    return isinstance(leaf, float) or (is_numeric_array(leaf) and leaf.dtype.kind != "i")


@st.composite
def _fancy_indices(draw, shape):
    count = draw(st.integers(0, 4))
    return tuple(
        draw(
            st.one_of(
                st.slices(length),
                st.integers(-length, length - 1),
                st.lists(st.integers(-length, length - 1), min_size=count, max_size=count),
            )
        )
        for length in shape
    )


def indices(shape):
    """Anything that NumPy accepts as an index into an array of this shape."""
    return st.one_of(
        _fancy_indices(shape),
        hnp.basic_indices(shape, allow_newaxis=True),
        hnp.arrays(bool, shape[:1], fill=st.nothing()),
    )


@st.composite
def elements(draw, shape):
    """An `index` or a `mask` for this shape, and the elements that it should select."""
    expected = np.zeros(shape, bool)
    if draw(st.booleans()):
        key = draw(indices(shape))
        expected[key] = True
        return tfz.index[key], expected
    own = [draw(st.sampled_from([n, 1])) for n in shape[draw(st.integers(0, 1)) :]]
    mask = np.asarray(np.random.default_rng(draw(_SEEDS)).random(own) < 0.5)
    return tfz.mask(mask), expected | mask


def algebra(simple):
    """Expressions over `(spec, list of masks)` pairs, worked out on both."""

    def binary(operations, left, right):
        on_specs, on_masks = operations
        return on_specs(left[0], right[0]), list(map(on_masks, left[1], right[1]))

    operations = st.sampled_from(
        [(operator.or_,) * 2, (operator.and_,) * 2, (operator.sub, lambda a, b: a & ~b)]
    )

    def expressions(operands):
        inverses = operands.map(lambda pair: (~pair[0], [~mask for mask in pair[1]]))
        return st.builds(binary, operations, operands, operands) | inverses

    return st.recursive(simple, expressions, max_leaves=5)


def specs(tree):
    """A spec for `tree`, and for each leaf the mask that it should select."""
    leaves = named_leaves(tree)

    def whole(spec, test):
        shapes = [leaf.shape if is_numeric_array(leaf) else () for _, leaf in leaves]
        return spec, [np.full(s, test(*pair)) for s, pair in zip(shapes, leaves, strict=True)]

    def under(name, depth):
        prefix = ".".join(name.split(".")[:depth])
        return whole(tfz.path(prefix), lambda other, _: f"{other}.".startswith(f"{prefix}."))

    @st.composite
    def part(draw):
        name, leaf = draw(st.sampled_from([p for p in leaves if is_numeric_array(p[1])]))
        spec, masks = under(name, None)
        if leaf.size == 0:
            return spec, masks
        inner, mask = draw(elements(leaf.shape))
        return spec & inner, [mask if own.any() else own for own in masks]

    kinds = [
        whole(tfz.is_array, lambda _, leaf: is_numeric_array(leaf)),
        whole(tfz.is_parameter, lambda _, leaf: can_train(leaf)),
    ]
    paths = st.builds(under, st.sampled_from([name for name, _ in leaves]), st.integers(1, 3))
    return algebra(st.one_of(part(), part(), paths, st.sampled_from(kinds)))


@st.composite
def selections(draw, leaves):
    """A tree, a spec, and the expected mask for each leaf."""
    tree = draw(trees(leaves))
    return tree, *draw(specs(tree))


@st.composite
def trainings(draw):
    """A smooth tree, `trainable` and `frozen` as keywords, and each leaf's trainable mask."""
    tree = draw(trees(smooth_leaves))
    (trainable, chosen), (frozen, held) = draw(specs(tree)), draw(specs(tree))
    # One element always trains. And a pattern that names only an integer is an error.
    corner = tfz.path("w") & tfz.index[0, 0]
    keywords = {"trainable": tfz.select(tree, trainable) | corner, "frozen": frozen - corner}
    facts = zip(jax.tree.leaves(tree), chosen, held, strict=True)
    masks = [np.array(can_train(leaf) & yes & ~no) for leaf, yes, no in facts]
    masks[-1][0, 0] = True
    return tree, keywords, masks


def coupled_loss(tree):
    """A loss in which each parameter's gradient depends on all of the others."""
    return jnp.log1p(sum(jnp.sum(jnp.sin(x)) for x in jax.tree.leaves(tree) if can_train(x)) ** 2)


def plain_gradient(tree):
    """`jax.grad` of `coupled_loss`, as one entry for each leaf; `None` where it has none."""
    parameters = [x if can_train(x) else None for x in jax.tree.leaves(tree)]
    return jax.device_get(jax.jit(jax.grad(coupled_loss))(parameters))
