"""Low-rank adapters: a frozen matrix, plus the product of two thin ones that train."""

import dataclasses
import math
import numbers
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from treefreeze._errors import quoted
from treefreeze._regions.arrays import in_device_memory, in_memory_of
from treefreeze._regions.picks import Pick, fingerprint, packed_shape, put, take
from treefreeze._regions.region import Block
from treefreeze._rules.rule import Rule
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.spec import Spec
from treefreeze._tree.leaves import describe, is_array, is_key
from treefreeze._types import NDArray, Shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LowRank:
    """The factors that stand for a matrix in `params`, under the rule `low_rank`.

    Attributes:
        down: An array of shape `(..., inputs, rank)`, whose leading axes are the stacked ones.
        up: An array of shape `(..., rank, outputs)`.
    """

    __module__ = "treefreeze"

    down: Any
    up: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LowRankRule(Rule):
    """What `low_rank` returns. Once `optional`, it may reach nothing that trains."""

    rank: int
    in_axes: tuple[int, ...]
    key_data: Any
    key_impl: str
    alpha: float
    stacked: int
    optional: bool = False

    def _kind(self) -> str:
        return "low_rank"

    def _resolved(self, selections: tuple[Spec, ...]) -> Any:
        return dataclasses.replace(self, _specs=selections, optional=True)

    def adapts(self, shape: Shape) -> bool:
        return len(shape) - self.stacked >= 2


def low_rank(
    spec: SpecLike,
    rank: int | np.integer,
    *,
    in_axis: int | Sequence[int],
    key: PRNGKeyArray | Any,
    alpha: int | float | None = None,
    stacked: int = 0,
) -> Rule:
    """Train matrices through low-rank factors (LoRA), with the model's code unchanged.

    Each matrix stays as it is, and `alpha / rank * down @ up` is added to it. `params` holds a
    `LowRank(down, up)` in its place. `up` starts at zero, so the model starts unchanged. Vectors
    in the spec train in full.

    Args:
        spec: The leaves to adapt. Only those that are also `trainable` get factors.
        rank: The length of the axis that the two factors share.
        in_axis: The axis or axes that a layer's input meets: -1 for Equinox and PyTorch, -2 for
            Flax, GPT-2 and embedding tables.
        key: A JAX random key. With each leaf's name, it draws `down` uniformly in ±1/√inputs.
        alpha: The numerator of the scale. By default it is `rank`, for a scale of 1.
        stacked: How many leading axes are layers or experts, each with factors of its own.

    Returns:
        A rule, to pass as `via=`.

    Examples:
        >>> model = {"head": jnp.ones(8), "w": jnp.ones((16, 8))}
        >>> lora = tfz.low_rank("w", 2, in_axis=-2, key=jax.random.key(0))
        >>> params, rest = tfz.split(model, trainable="w", via=lora)
        >>> params["w"].down.shape, params["w"].up.shape
        ((16, 2), (2, 8))
    """
    spec = as_spec(spec)
    in_axes: Any = tuple(in_axis) if isinstance(in_axis, tuple | list) else (in_axis,)
    requirements = {
        f"`rank` must be a positive integer, not {rank!r}": _is_int(rank) and rank > 0,
        f"`stacked` must be a count of axes, not {stacked!r}": _is_int(stacked) and stacked >= 0,
        f"`in_axis` must be an axis or a tuple of axes, not {in_axis!r}": (
            bool(in_axes) and all(map(_is_int, in_axes))
        ),
        f"`alpha` must be a finite number, not {alpha!r}": (
            alpha is None or (isinstance(alpha, numbers.Real) and math.isfinite(alpha))
        ),
        f"`key` must be one key, such as jax.random.key(0), not {describe(key)}": _is_one_key(key),
    }
    for problem, met in requirements.items():
        if not met:
            raise ValueError(f"In low_rank({spec!r}), {problem}.")
    key = key if is_key(key) else jax.random.wrap_key_data(key)
    return LowRankRule(
        (spec,),
        int(rank),
        tuple(map(int, in_axes)),
        jax.random.key_data(key),
        str(jax.random.key_impl(key)),
        float(rank if alpha is None else alpha),
        int(stacked),
    )


def _is_int(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_one_key(key: Any) -> bool:
    if is_key(key):
        return key.shape == ()
    return is_array(key) and key.ndim == 1 and key.dtype == jnp.uint32


class Factoring(NamedTuple):
    """How one leaf is factored.

    Attributes:
        rule: The index of its rule, among those of the split.
        in_axes: The leaf's input axes, non-negative and ascending.
        stacked: How many leading axes have factors of their own.
        rank: The length of the axis that the factors share.
        alpha: The product is scaled by this over the rank.
    """

    rule: int
    in_axes: tuple[int, ...]
    stacked: int
    rank: int
    alpha: float

    def shapes(self, shape: Shape) -> tuple[Shape, Shape]:
        """The shapes of `down` and `up`, for an array of `shape`."""
        stack, inputs = shape[: self.stacked], math.prod(shape[axis] for axis in self.in_axes)
        outputs = math.prod(
            n for axis, n in enumerate(shape) if axis >= self.stacked and axis not in self.in_axes
        )
        return (*stack, inputs, self.rank), (*stack, self.rank, outputs)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def merged(self, base: ArrayLike, layers: Pick, down: NDArray, up: NDArray) -> Array:
        """The leaf `base`, with the scaled product of the factors added to those `layers`."""
        base, stacked = jnp.asarray(base), range(self.stacked)
        old = in_device_memory(take(layers, base))
        out_axes = [axis for axis in range(old.ndim) if axis not in (*stacked, *self.in_axes)]
        order = [*stacked, *self.in_axes, *out_axes]
        product = jnp.matmul(down, up * self.scale, precision="highest")
        product = product.reshape([old.shape[axis] for axis in order])
        new = old.astype(product.dtype) + product.transpose(np.argsort(order))
        return in_memory_of(base, put(layers, base, new.astype(base.dtype)))

    def takes_whole_matrices(self, pick: Pick) -> bool:
        """Whether `pick` is a block of the stacked axes, with all of the others."""
        return pick is True or (
            isinstance(pick, Block) and all(axis is None for axis in pick.axes[self.stacked :])
        )

    def picks(self, shape: Shape, pick: Pick) -> list[Pick]:
        """For each factor of the whole stack, the part that belongs to the layers in `pick`."""
        if not isinstance(pick, Block):
            return [pick, pick]
        return [Block(own, (*pick.axes[: self.stacked], None, None)) for own in self.shapes(shape)]


def factoring(
    rule: LowRankRule, index: int, name: str, shape: Shape, reached: Pick, trained: Pick
) -> Factoring:
    """How `rule` factors a leaf. It must have `reached` exactly the `trained` elements."""
    subject = f"{rule!r} does not fit {quoted(name)}, of shape {shape}"
    axes = range(rule.stacked, len(shape))
    in_axes = sorted({axis + len(shape) if axis < 0 else axis for axis in rule.in_axes})
    if len(in_axes) < len(rule.in_axes) or not set(in_axes) < set(axes):
        shown = rule.in_axes[0] if len(rule.in_axes) == 1 else rule.in_axes
        raise ValueError(
            f"{subject}: with stacked={rule.stacked}, `in_axis` must be some but not all of the "
            f"axes {list(axes)}, each once, and is {shown}.\n  Use -1 for Equinox and PyTorch, and "
            "-2 for Flax and GPT-2."
        )
    result = Factoring(index, tuple(in_axes), rule.stacked, rule.rank, rule.alpha)
    if not result.takes_whole_matrices(trained) or fingerprint(reached) != fingerprint(trained):
        raise ValueError(
            f"{subject}: it reaches only some elements of a matrix, or only some of the layers "
            "that train.\n  Select whole matrices, alike in the rule and in `trainable`. If the "
            "first axis counts layers, pass stacked=1."
        )
    (*_, inputs, _), (*_, outputs) = result.shapes(shape)
    if rule.rank > max(inputs, outputs):
        raise ValueError(
            f"{subject}: its rank of {rule.rank} exceeds both the {inputs} inputs and the "
            f"{outputs} outputs.\n  Use a rank of at most {min(inputs, outputs)}, or train this "
            "leaf in full."
        )
    return result


def initial_factors(
    rule: LowRankRule, factors: Factoring, name: str, shape: Shape, pick: Pick, dtype: DTypeLike
) -> list[Array]:
    key = jax.random.wrap_key_data(rule.key_data, impl=rule.key_impl)
    key = jax.random.fold_in(key, zlib.crc32(name.encode(errors="backslashreplace")))
    # Drawing for the whole stack gives a layer the same start whichever others are selected.
    whole, _ = factors.shapes(shape)
    limit = 1 / math.sqrt(max(whole[-2], 1))
    down = jax.random.uniform(key, whole, jnp.float32, -limit, limit).astype(dtype)
    up = jnp.zeros(factors.shapes(packed_shape(pick, shape))[1], dtype)
    return [take(factors.picks(shape, pick)[0], down), up]
