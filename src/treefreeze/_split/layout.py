"""The layout of a split: everything about it but the trained values."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from treefreeze._errors import listed, quoted
from treefreeze._regions.picks import Pick, Picks, difference_by_leaf, packed_shape, union_by_leaf
from treefreeze._regions.region import Region
from treefreeze._rules.codes import Codes, is_codes
from treefreeze._rules.derived import Derivation
from treefreeze._rules.form import Form, Site
from treefreeze._rules.rule import Rule, governed_by
from treefreeze._rules.tied import Sources
from treefreeze._specs.selection import Selection, selection_of
from treefreeze._specs.spec import Query
from treefreeze._tree.flatten import flatten
from treefreeze._tree.leaves import describe, is_numeric, shape_of
from treefreeze._tree.outline import Outline, Role
from treefreeze._types import Operands, PyTree, Shape


class TrainedLeaf(NamedTuple):
    """A leaf of which some or all trains.

    Attributes:
        position: Its position among the model's leaves.
        dtype: Its own dtype.
        pick: The elements that train.
        untied: Those of them that `params` holds, if others follow a tie.
        sources: Then also, where all of `pick` get their values.
        form: How the arrays of `params` stand for the free elements.
        places: For many scattered elements, the map that spares them a scatter.
        sharding: Where a leaf that follows a tie belongs, if it is on a mesh.
    """

    position: int
    dtype: Any
    pick: Pick
    untied: Pick | None = None
    sources: Sources | None = None
    form: Any = Form()
    places: Any = None
    sharding: Any = None

    @property
    def free(self) -> Pick:
        return self.pick if self.untied is None else self.untied

    def site(self, outline: Outline, masters: bool) -> Site:
        name, shape = outline.names[self.position], outline.shapes[self.position]
        dtype = jax.dtypes.canonicalize_dtype(self.dtype)
        return Site(name, shape, dtype, self.pick, self.free, masters)


class Parameter(NamedTuple):
    """One array of `params`.

    Attributes:
        leaf: The leaf that it stands for.
        name: The leaf's name, and `path` after it.
        path: With the fields that follow, its `Part` of the leaf's form.
    """

    leaf: TrainedLeaf
    name: str
    path: str
    full_shape: Shape
    pick: Pick
    dtype: Any

    @property
    def shape(self) -> Shape:
        return packed_shape(self.pick, self.full_shape)

    @property
    def key(self) -> tuple[int, str]:
        """Equal for the arrays that stand for the same thing in two splits of one model."""
        return self.leaf.position, self.path


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class SplitSelection(Selection):
    """What changes in a split, and what is `held`: the elements that a rule would have computed."""

    held: Picks

    def _claims(self, query: Query) -> Iterable[int]:
        if Role.STATE not in query.outline.roles or query.scope:
            return ()
        return (
            p for p, x in zip(query.positions, self._pick(query), strict=True) if x is not False
        )


def selection_under(outline: Outline, picks: Picks, rules: Sequence[Rule]) -> Selection:
    """The selection that, as `trainable` under these resolved rules, changes just `picks`."""
    selection, held = selection_of(outline, picks), {}
    for rule in rules:
        if rule._computes:
            held = union_by_leaf(held, difference_by_leaf(governed_by(rule, outline.shapes), picks))
    return SplitSelection(outline.names, outline.shapes, selection._picks, held)


@jax.tree_util.register_pytree_node_class
class Layout:
    """What a `Rest` holds.

    Attributes:
        outline: The model's, blank.
        kept: The model's leaves. `None` for an alias, and for a leaf that is made anew whole;
            `Codes` for one that is quantised.
        trained: The leaves that train, in tree order and without aliases.
        derivations: The elements that are then computed from the model, in order.
        rules: The rules, resolved.
        masters: Whether `params` holds narrow floats as float32.
        numbers: The positions of the frozen parameters that were Python numbers.
    """

    def __init__(
        self,
        outline: Outline,
        kept: Sequence[Any],
        trained: Sequence[TrainedLeaf],
        derivations: Sequence[Derivation] = (),
        rules: Sequence[Rule] = (),
        masters: bool = False,
        numbers: tuple[int, ...] = (),
    ) -> None:
        self.outline, self.kept, self.trained = outline, list(kept), tuple(trained)
        self.derivations, self.rules = tuple(derivations), tuple(rules)
        self.masters, self.numbers = masters, numbers

    @property
    def names(self) -> tuple[str, ...]:
        return self.outline.names

    def unflatten(self, leaves: Sequence[Any]) -> PyTree:
        return self.outline.unflatten(leaves)

    def tree_flatten(self) -> tuple[Any, Any]:
        children = self.kept, self.trained, self.derivations, self.rules
        return children, (self.outline, self.masters, self.numbers)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "Layout":
        return cls(static[0], *children, *static[1:])

    def keeping(self, kept: Sequence[Any]) -> "Layout":
        """The same layout, around other frozen leaves."""
        (_, *children), static = self.tree_flatten()
        return self.tree_unflatten(static, (kept, *children))

    def replacing(self, leaves: Mapping[int, Any]) -> "Layout":
        """The same layout, with other frozen leaves at these positions."""
        return self.keeping([leaves.get(p, x) for p, x in enumerate(self.kept)]) if leaves else self

    @functools.cached_property
    def codes(self) -> dict[int, Codes]:
        """The quantised leaves, by position."""
        return {position: leaf for position, leaf in enumerate(self.kept) if is_codes(leaf)}

    def kept_leaves(self) -> list[tuple[int, Any]]:
        """The first leaves of this pytree, which are those of `kept`, each with its position."""
        return [
            (position, leaf)
            for position, kept in enumerate(self.kept)
            for leaf in ((kept.codes, kept.scales) if is_codes(kept) else (kept,))
            if leaf is not None
        ]

    @functools.cached_property
    def sites(self) -> dict[int, Site]:
        return {leaf.position: leaf.site(self.outline, self.masters) for leaf in self.trained}

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        """One entry for each leaf of `params`."""
        return [
            Parameter(leaf, ".".join(filter(None, (site.name, part.path))), *part)
            for leaf, site in zip(self.trained, self.sites.values(), strict=True)
            for part in leaf.form.parts(site)
        ]

    def changing(self, *, adapted: bool = True) -> Picks:
        """The elements that train or are derived. Without `adapted`, none under an adapter."""
        picks = {x.position: x.pick for x in self.trained if adapted or not x.form.keeps_base}
        for derivation in self.derivations:
            picks = union_by_leaf(picks, {derivation.position: derivation.pick})
        return picks

    def picks(self) -> list[Pick]:
        """What changes of each leaf, under all of its names."""
        return list(self.selection()._picks)

    def selection(self) -> Selection:
        picks = {p: x.on_host() if isinstance(x, Region) else x for p, x in self.changing().items()}
        return selection_under(self.outline, picks, self.rules)

    def by_leaf(self, arrays: Sequence[Any]) -> dict[int, list[Any]]:
        """One item for each of `parameters`, grouped by the position of its leaf."""
        groups = collections.defaultdict(list)
        for parameter, array in zip(self.parameters, arrays, strict=True):
            groups[parameter.leaf.position].append(array)
        return dict(groups)

    def as_params(self, arrays: Sequence[ArrayLike]) -> PyTree:
        """The tree that `split` returns, from one array for each of `parameters`."""
        leaves: list[Any] = [None] * len(self.names)
        groups = self.by_leaf(arrays)
        for leaf in self.trained:
            if leaf.position in groups:
                leaves[leaf.position] = leaf.form.node(groups[leaf.position], leaf.free)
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
            is_real = not jnp.issubdtype(parameter.dtype, jnp.complexfloating)
            if shape_of(array) != parameter.shape or (is_real and jnp.iscomplexobj(array)):
                remedy = (
                    "A split of a stacked ensemble cannot be mapped over. Split each member: "
                    "params, rest = filter_vmap(lambda model: split(model, ...))(ensemble)."
                    if len(parameter.shape) > np.ndim(array)
                    else "Pass the `params` that belong to this `rest`; for a batch of them, use "
                    "jax.vmap."
                )
                raise ValueError(
                    f"In `params`, {quoted(parameter.name)} is {describe(array)}, where the split "
                    f"had {parameter.dtype}{list(parameter.shape)}.\n  {remedy}"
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
