"""The layout of a split: everything about it but the trained values."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from treefreeze._errors import listed, quoted
from treefreeze._regions.picks import Pick, packed_shape
from treefreeze._regions.region import Packed, Region
from treefreeze._rules.low_rank import Factoring, LowRank, LowRankRule
from treefreeze._rules.mapped import MappedPart
from treefreeze._rules.rule import Rule, reach_of
from treefreeze._rules.tied import Sources
from treefreeze._specs.selection import Selection
from treefreeze._tree.flatten import flatten
from treefreeze._tree.leaves import at_least_float32, describe, is_numeric, shape_of
from treefreeze._tree.outline import Outline
from treefreeze._types import Operands, PyTree, Shape


class TrainedLeaf(NamedTuple):
    """A leaf of which some or all trains.

    Attributes:
        position: Its position among the model's leaves.
        dtype: Its own dtype.
        pick: The elements that change.
        untied: Those of them that `params` holds, if others follow a tie.
        sources: Then also, where all of `pick` get their values.
        mappings: The changes of variable among the free elements.
        factoring: Its low-rank form, if it has one.
        places: For many scattered elements, the map that spares them a scatter.
        sharding: Where a leaf that follows a tie belongs, if it is on a mesh.
    """

    position: int
    dtype: Any
    pick: Pick
    untied: Pick | None = None
    sources: Sources | None = None
    mappings: tuple[MappedPart, ...] = ()
    factoring: Factoring | None = None
    places: Any = None
    sharding: Any = None

    @property
    def free(self) -> Pick:
        return self.pick if self.untied is None else self.untied


class Parameter(NamedTuple):
    """One array of `params`.

    Attributes:
        leaf: The leaf that it stands for.
        factor: `"down"` or `"up"` for a low-rank factor, and otherwise empty.
        name: The leaf's name, and the factor's after it.
        full_shape: The shape of the leaf, or of the factor for all layers.
        pick: What the array holds of that.
    """

    leaf: TrainedLeaf
    factor: str
    name: str
    full_shape: Shape
    pick: Pick

    @property
    def shape(self) -> Shape:
        return packed_shape(self.pick, self.full_shape)

    @property
    def key(self) -> tuple[int, str]:
        """Equal for the arrays that stand for the same thing in two splits of one model."""
        return self.leaf.position, self.factor


@jax.tree_util.register_pytree_node_class
class Layout:
    """What a `Rest` holds.

    Attributes:
        outline: The model's, blank.
        kept: The model's leaves. `None` for an alias, and for a leaf that `params` replaces whole.
        trained: The leaves that train, in tree order and without aliases.
        rules: The rules, resolved.
        masters: Whether `params` holds narrow floats as float32.
        numbers: The positions of the frozen parameters that were Python numbers.
    """

    def __init__(
        self,
        outline: Outline,
        kept: Sequence[Any],
        trained: Sequence[TrainedLeaf],
        rules: Sequence[Rule] = (),
        masters: bool = False,
        numbers: tuple[int, ...] = (),
    ) -> None:
        self.outline, self.kept, self.trained = outline, list(kept), tuple(trained)
        self.rules, self.masters, self.numbers = tuple(rules), masters, numbers

    @property
    def names(self) -> tuple[str, ...]:
        return self.outline.names

    def unflatten(self, leaves: Sequence[Any]) -> PyTree:
        return self.outline.unflatten(leaves)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.kept, self.trained, self.rules), (self.outline, self.masters, self.numbers)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "Layout":
        return cls(static[0], *children, *static[1:])

    def keeping(self, kept: Sequence[Any]) -> "Layout":
        """The same layout, around other frozen leaves."""
        return Layout(self.outline, kept, self.trained, self.rules, self.masters, self.numbers)

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        """One entry for each leaf of `params`."""
        result = []
        for leaf in self.trained:
            name, shape = self.names[leaf.position], self.outline.shapes[leaf.position]
            if leaf.factoring:
                forms: Any = leaf.factoring.shapes(shape), leaf.factoring.picks(shape, leaf.pick)
                for factor, *form in zip(("down", "up"), *forms, strict=True):
                    result.append(Parameter(leaf, factor, f"{name}.{factor}".lstrip("."), *form))
            elif leaf.free is not False:
                result.append(Parameter(leaf, "", name, shape, leaf.free))
        return result

    def dtype_in_params(self, leaf: TrainedLeaf) -> np.dtype:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        return at_least_float32(dtype) if self.masters else dtype

    def picks(self) -> list[Pick]:
        """What trains of each leaf, under all of its names."""
        own = {leaf.position: leaf.pick for leaf in self.trained}
        picks = (own.get(self.outline.first(p), False) for p in range(len(self.names)))
        return [pick.on_host() if isinstance(pick, Region) else pick for pick in picks]

    def adaptable(self) -> list[int]:
        """The positions of the leaves that have low-rank factors whenever they train."""
        reached = {
            position
            for rule in self.rules
            if isinstance(rule, LowRankRule)
            for position, pick in enumerate(reach_of(rule)[0])
            if pick is not False and rule.adapts(self.outline.shapes[position])
        }
        return sorted(reached)

    def selection(self) -> Selection:
        return Selection(self.names, self.outline.shapes, tuple(self.picks()))

    def as_params(self, arrays: Sequence[ArrayLike]) -> PyTree:
        """The tree that `split` returns, from one array for each of `parameters`."""
        leaves: list[Any] = [None] * len(self.names)
        for parameter, array in zip(self.parameters, arrays, strict=True):
            position = parameter.leaf.position
            if parameter.factor == "up":
                array = LowRank(leaves[position], array)
            elif not parameter.factor and isinstance(parameter.pick, Region):
                array = Packed(array)
            leaves[position] = array
        return self.outline.treedef.unflatten(leaves)

    def arrays_of(self, params: PyTree) -> Operands:
        """The inverse of `as_params`.

        Raises:
            ValueError: These are not the `params` of this split.
        """
        arrays, treedef = flatten(params)
        fits = len(arrays) == len(self.parameters) and all(map(is_numeric, arrays))
        if not fits or treedef != flatten(self.as_params(arrays))[1]:
            self._check_names(params)
        for parameter, array in zip(self.parameters, arrays, strict=True):
            is_real = not jnp.issubdtype(parameter.leaf.dtype, jnp.complexfloating)
            if shape_of(array) != parameter.shape or (is_real and jnp.iscomplexobj(array)):
                raise ValueError(
                    f"In `params`, {quoted(parameter.name)} is {describe(array)}, where the split "
                    f"had {self.dtype_in_params(parameter.leaf)}{list(parameter.shape)}.\n  Pass "
                    "the `params` that belong to this `rest`; for a batch of them, use jax.vmap."
                )
        return arrays

    def _check_names(self, params: PyTree) -> None:
        found = Outline(params).names
        wanted = Outline(self.as_params([np.zeros(())] * len(self.parameters))).names
        if found != wanted:
            odd = {"lacks": set(wanted) - set(found), "adds": set(found) - set(wanted)}
            facts = [f"{verb} {listed(sorted(map(quoted, x)))}" for verb, x in odd.items() if x]
            raise ValueError(
                f"`params` does not belong to this `rest`: it {' and '.join(facts) or 'differs'}."
                "\n  Pass the two results of one `split`, not the whole model."
            )
