"""Low-rank adapters: a frozen matrix, plus the product of two thin ones that train."""

import collections
import dataclasses
import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from treefreeze._errors import listed, quoted, quoted_list, warn
from treefreeze._regions.picks import Pick, packed_shape, take
from treefreeze._rules.adapter import (
    STACKED_FIRST,
    Adapter,
    AdapterRule,
    common_fields,
    is_int,
    structure_of,
)
from treefreeze._rules.form import Site
from treefreeze._rules.rule import Plan, Rule
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._types import Operand, PyTree, Shape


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
            Flax, GPT-2 and embedding tables, and -3 for Flax's query, key and value kernels.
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
    is_listed = isinstance(in_axis, tuple | list)
    in_axes: Any = tuple(in_axis) if is_listed else (in_axis,)
    requirements = {
        f"`rank` must be a positive integer, not {rank!r}": is_int(rank) and rank > 0,
        f"`in_axis` must be an axis or a tuple of axes, not {in_axis!r}": (
            bool(in_axes) and all(map(is_int, in_axes))
        ),
        f"`alpha` must be a finite number, not {alpha!r}": (
            alpha is None or (isinstance(alpha, numbers.Real) and math.isfinite(alpha))
        ),
        "`key` must be one key, such as jax.random.key(0)": key is not None,
    }
    common = common_fields(f"low_rank({spec!r})", stacked, key, requirements)
    alpha = float(rank if alpha is None else alpha)
    return LowRankRule((spec,), *common, int(rank), tuple(map(int, in_axes)), alpha, is_listed)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Factoring(Adapter):
    """How one leaf is factored.

    Attributes:
        in_axes: The leaf's input axes, non-negative and ascending.
        rank: The length of the axis that the factors share.
        alpha: The product is scaled by this over the rank.
    """

    in_axes: tuple[int, ...]
    rank: int
    alpha: float

    @property
    def kind(self) -> str:
        return "low_rank"

    def apply_to_layer(self, layer: Operand, arrays: Sequence[Operand]) -> Array:
        (down, up), inputs = arrays, [axis - self.stacked for axis in self.in_axes]
        order = [*inputs, *(axis for axis in range(layer.ndim) if axis not in inputs)]
        product = jnp.matmul(down, up * (self.alpha / self.rank), precision="highest")
        product = product.reshape([layer.shape[axis] for axis in order])
        new = layer.astype(product.dtype) + product.transpose(np.argsort(order))
        return new.astype(layer.dtype)

    def start(self, rules: Sequence[Any], site: Site, values: Any, known: Pick) -> list[Array]:
        key, (down, up) = rules[self.rule]._key_for(site.name), self.parts(site)
        # Drawing for the whole stack gives a layer the same start whichever others are selected.
        limit = 1 / math.sqrt(max(down.full_shape[-2], 1))
        drawn = jax.random.uniform(key, down.full_shape, jnp.float32, -limit, limit)
        zeros = jnp.zeros(packed_shape(up.pick, up.full_shape), up.dtype)
        return [take(down.pick, drawn.astype(down.dtype)), zeros]

    def identity(self, rules: Sequence[Any], position: int) -> object:
        return super().identity(rules, position), self.in_axes, self.alpha


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LowRankRule(AdapterRule):
    """What `low_rank` returns. It `is_listed` if `in_axis` was a sequence."""

    _kind: ClassVar[str] = "low_rank"

    rank: int
    in_axes: tuple[int, ...]
    alpha: float
    is_listed: bool

    def _governs(self, shape: Shape) -> bool:
        return len(shape) - self.stacked >= 2

    def _plan(self, plan: Plan, index: int) -> None:
        super()._plan(plan, index)
        if (named := plan.reaches[index][0].picks) and not plan.governed[index]:
            raise ValueError(
                f"{self!r} reaches no matrix: with stacked={self.stacked}, it has only vectors in "
                f"{quoted_list(plan.outline.names[p] for p in named)}. Name a matrix, or lower "
                "`stacked`."
            )
        doubts = collections.defaultdict(list)
        for position in sorted(plan.governed[index].keys() & plan.forms.keys()):
            site = plan.sites[position]
            if not self._is_resolved and (doubt := self._doubt(site.shape)):
                doubts[doubt].append(f"{quoted(site.name)}, of shape {site.shape}")
        for doubt, leaves in doubts.items():
            warn(f"{self!r} reaches {listed(leaves, 2)}. {doubt}")

    def _adapter(self, index: int, site: Site, sharding: Any) -> Adapter:
        axes, in_axes = range(self.stacked, len(site.shape)), self._in_axes_of(site.shape)
        if len(in_axes) < len(self.in_axes) or not set(in_axes) < set(axes):
            shown = self.in_axes[0] if len(self.in_axes) == 1 else self.in_axes
            usual = "Use -1 for Equinox and PyTorch, and -2 for Flax and GPT-2."
            raise ValueError(
                f"{self._misfit(site)}: with stacked={self.stacked}, `in_axis` must be some but "
                f"not all of the axes {list(axes)}, each once, and is {shown}.\n  "
                f"{STACKED_FIRST if 0 <= in_axes[0] < self.stacked else usual}"
            )
        inputs, outputs = self._sides(site.shape, in_axes)
        if self.rank > max(inputs, outputs):
            raise ValueError(
                f"{self._misfit(site)}: its rank of {self.rank} exceeds both the {inputs} inputs "
                f"and the {outputs} outputs.\n  Use a rank of at most {min(inputs, outputs)}, or "
                "train this leaf in full."
            )
        shapes = (inputs, self.rank), (self.rank, outputs)
        node = LowRank(*(jax.ShapeDtypeStruct(shape, site.dtype) for shape in shapes))
        return Factoring(index, self.stacked, *structure_of(node), in_axes, self.rank, self.alpha)

    def _in_axes_of(self, shape: Shape) -> tuple[int, ...]:
        return tuple(sorted({axis + len(shape) if axis < 0 else axis for axis in self.in_axes}))

    def _sides(self, shape: Shape, in_axes: Sequence[int]) -> tuple[int, int]:
        """How many inputs and outputs a layer has."""
        others = (n for axis, n in enumerate(shape) if axis >= self.stacked and axis not in in_axes)
        return math.prod(shape[axis] for axis in in_axes), math.prod(others)

    def _doubt(self, shape: Shape) -> str | None:
        """Why the factors of such a leaf are probably not those that were meant."""
        in_axes, axes = self._in_axes_of(shape), range(self.stacked, len(shape))
        inputs, outputs = self._sides(shape, in_axes)
        ends = itertools.chain(*((axes[:cut], axes[cut:]) for cut in range(1, len(axes))))
        best = min(ends, key=lambda own: sum(self._sides(shape, own)))
        size, least = (self.rank * sum(self._sides(shape, own)) for own in (in_axes, best))
        if size > max(2 * least, inputs * outputs / 4):
            better = tuple(axis - len(shape) for axis in best)
            shown = better[0] if len(better) == 1 else better
            return (
                f"Its factors have {size:,} numbers, for a layer of {inputs * outputs:,}. "
                "`in_axis` must be all the axes that the input meets, and `stacked` those that "
                f"count layers. With in_axis={shown} they have {least:,}."
            )
        if self.is_listed:
            return None
        meant = f"If it is meant, write in_axis={self.in_axes}."
        if inputs == 1 and outputs > 1:
            return f"It has one input, as a quantiser's scales do. Narrow the spec. {meant}"
        if len(axes) > 2 and in_axes[0] != axes[0]:
            return (
                f"All along axis {axes[0]}, it shares one factor. If that axis counts layers, pass "
                f"stacked={self.stacked + 1}; if the input meets it, put it in `in_axis`. "
                f"{STACKED_FIRST} {meant}"
            )
        if self.stacked and shape[0] >= 16 and 2 * shape[axes[0]] <= min(shape[0], shape[-1]):
            return f"It takes axis 0 for {shape[0]:,} layers. {STACKED_FIRST} {meant}"
        return None

    def _stand_in(self, leaf: Any) -> PyTree:
        return LowRank(leaf, leaf)

    def _label(self) -> str:
        return f"low_rank({self.rank})"

    def _settings(self) -> str:
        return (
            f", rank {self.rank}, alpha {self.alpha}, axes {self.in_axes}, stacked {self.stacked}"
        )
