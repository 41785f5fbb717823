"""All that a trainer holds at one step, as plain values, and the ways to change it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treefreeze._errors import listed, quoted, quoted_list, warn
from treefreeze._optim import carry, compat
from treefreeze._optim.carry import AnnotatedOptState
from treefreeze._optim.cohorts import Cohort, without_cohorts
from treefreeze._optim.groups import init_for_split
from treefreeze._optim.slots import slots_of
from treefreeze._regions.grid import Grid
from treefreeze._regions.picks import (
    Pick,
    Picks,
    difference,
    difference_by_leaf,
    fingerprint,
    intersection_by_leaf,
    put,
    repack,
    take,
    union,
    union_by_leaf,
    within,
)
from treefreeze._rules.codes import expanded, is_codes, unexpanded
from treefreeze._rules.rule import Rule
from treefreeze._specs.coerce import SpecLike
from treefreeze._split.layout import Layout, TrainedLeaf
from treefreeze._split.limits import limits_of, within_limits
from treefreeze._split.mutation import in_nnx_objects
from treefreeze._split.planning import plan
from treefreeze._split.values import initial_arrays, plain_leaves, with_codes
from treefreeze._trainer.placement import placed_like, snapshot
from treefreeze._tree import containers
from treefreeze._tree.leaves import (
    as_strong_array,
    committed_sharding,
    describe,
    is_array,
    is_inexact_array_like,
    is_key,
    is_numeric,
    on_devices,
    on_host,
    shape_of,
)
from treefreeze._tree.outline import Outline, Role
from treefreeze._types import PyTree


@dataclasses.dataclass(frozen=True)
class TrainState:
    """Everything about a run at one step.

    Attributes:
        optimizer: The optimiser.
        layout: The split.
        arrays: The leaves of `params`.
        state: What the loss updates by itself.
        opt_state: The optimiser's state.
        cohorts: The elements that have taken fewer steps than its counters say.
        altered: By position, the kept elements that may differ from the first model's.
        steps: How many steps were asked for.
        skipped: How many of them were not applied.
    """

    optimizer: Any
    layout: Layout
    arrays: list[Any]
    state: PyTree
    opt_state: Any
    cohorts: tuple[Cohort, ...] = ()
    altered: Picks = dataclasses.field(default_factory=dict)
    steps: int = 0
    skipped: int = 0

    def has_history(self) -> bool:
        """Whether the optimiser's state may differ from what `init` would give."""
        if self.steps > 0:
            return True
        own, initial = (jax.tree.leaves(x.opt_state) for x in (self, self.restarted()))
        pairs = zip(map(as_strong_array, own), map(as_strong_array, initial), strict=True)
        return any(differing(*pair) is not False for pair in pairs)

    def altered_so_far(self) -> Picks:
        """The elements of the unmerged model that may differ from the first model's."""
        moved, layout = self.layout.changing(adapted=False), self.layout
        if self.steps == 0:  # Only a rule, or JAX's own rounding, has touched them.
            touched = limits_of(layout).keys() | {x.position for x in layout.derivations}
            for leaf, site in zip(layout.trained, layout.sites.values(), strict=True):
                is_exact = leaf.dtype == site.dtype and site.shape and not leaf.form.kind
                if is_exact and leaf.position not in touched:
                    del moved[leaf.position]
        return union_by_leaf(self.altered, moved)

    def altered_outside_params(self) -> list[str]:
        """The floating leaves with changes that `params` does not hold, as after a `reselect`."""
        changed = difference_by_leaf(self.altered, self.layout.changing(adapted=False))
        kept = list(map(unexpanded, self.layout.kept))
        return [self.layout.names[p] for p in sorted(changed) if is_inexact_array_like(kept[p])]

    def annotated(self) -> AnnotatedOptState:
        slots = slots_of(self.optimizer, self.opt_state, self.layout, self.arrays)
        return AnnotatedOptState(self.opt_state, slots, self.cohorts)

    def with_annotated(self, annotated: AnnotatedOptState) -> "TrainState":
        return dataclasses.replace(self, opt_state=annotated.state, cohorts=annotated.cohorts)

    def restarted(self) -> "TrainState":
        """The same, with the optimiser's initial state."""
        opt_state = init_for_split(self.optimizer, self.layout, self.layout.as_params(self.arrays))
        check_line_search(self.layout, opt_state)
        return dataclasses.replace(self, opt_state=opt_state, cohorts=())


def outline_to_train(model: PyTree) -> Outline:
    """A model's outline, in which the counters of NNX layers are arrays, so that they can run."""
    outline = Outline(model)
    if not containers.nnx_objects(model):
        return outline
    found, leaves = outline.roles, list(outline.leaves)
    for position in in_nnx_objects(outline):
        if found[position] is Role.STATE and is_numeric(leaves[position]):
            leaves[position] = as_strong_array(leaves[position])
    return Outline(outline.unflatten(leaves))


def check_line_search(layout: Layout, opt_state: PyTree) -> None:
    searches = any(map(compat.is_line_search, compat.state_types(opt_state)))
    if searches and (names := [quoted(layout.names[p]) for p in limits_of(layout)]):
        raise ValueError(
            f"{listed(names)} is bounded, and the optimiser has a line search. Projecting after "
            "such a search stops far from the optimum.\n  Use `mapped` in place of `bounded`, or "
            "give `ravel`'s vector and `unravel.bounds` to SciPy."
        )


def with_snapshots(layout: Layout, trusted: Sequence[Any] = ()) -> Layout:
    """The same layout, with a copy of each NumPy array that the caller could still change."""
    own = set(map(id, trusted))
    return layout.keeping([leaf if id(leaf) in own else snapshot(leaf) for leaf in layout.kept])


def with_params(old: TrainState, params: PyTree) -> TrainState:
    arrays = list(map(placed_like, old.arrays, old.layout.arrays_of(params)))
    altered = union_by_leaf(old.altered, old.layout.changing(adapted=False))
    return dataclasses.replace(old, arrays=within_limits(old.layout, arrays), altered=altered)


def after_new_values(old: TrainState, new: TrainState) -> TrainState:
    """Restart an optimiser that keeps a copy of the replaced values; or warn, if it has run."""
    copies = carry.copies_of_parameters(new.annotated())
    if copies and not old.has_history():
        return new.restarted()
    if copies := [name for name, is_stale in copies.items() if is_stale]:
        warn(
            f"The optimiser keeps parameters of its own in {listed(copies)}, which may pull the "
            "new values back to the old. To start it afresh, pass "
            "opt_state=optimizer.init(params) to `replace` too."
        )
    return new


def with_optimizer(old: TrainState, optimizer: compat.Transformation, keep: bool) -> TrainState:
    """The state under another optimiser, which starts afresh unless it is to `keep` what it can."""
    new = dataclasses.replace(old, optimizer=optimizer).restarted()
    return new.with_annotated(carry.to_optimizer(old.annotated(), new.annotated())) if keep else new


def with_opt_state(old: TrainState, opt_state: PyTree, cohorts: Sequence[Cohort]) -> TrainState:
    """The state with these moments. `cohorts` apply unless `opt_state` brings its own."""
    opt_state, cohorts = without_cohorts(opt_state, old.layout, cohorts)
    outline = Outline(old.opt_state)
    found = _by_path(old.opt_state, opt_state) or outline.counterparts(opt_state, "opt_state")
    for name, was, now in zip(outline.names, outline.leaves, found, strict=True):
        if shape_of(was) != shape_of(now):
            raise ValueError(
                f"In `opt_state`, {quoted(name)} is {describe(now)}, and the optimiser's is "
                f"{describe(was)}. Start from `trainer.opt_state`."
            )
    leaves = map(placed_like, map(as_strong_array, outline.leaves), found)
    opt_state = outline.treedef.unflatten(leaves)
    new = dataclasses.replace(old, opt_state=opt_state)
    return new.with_annotated(carry.with_capped_lags(new.annotated(), cohorts))


def _by_path(like: PyTree, tree: PyTree) -> list[Any] | None:
    """The leaves of `tree` in the order of `like`, if it differs only in its types of container.

    Without a target, Orbax restores every container as a dict or a list.
    """
    if type(tree) not in (dict, list):
        return None
    own, given = (
        {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in pairs}
        for pairs in map(jax.tree.leaves_with_path, (like, tree))
    )
    fits = own.keys() == given.keys() and len(own) == len(jax.tree.leaves(like))
    return [given[path] for path in own] if fits else None


def reselected(
    old: TrainState,
    trainable: SpecLike,
    frozen: SpecLike,
    rules: Sequence[Rule] | None,
    fresh: bool,
) -> TrainState:
    """The state under another selection. Elements that stay keep their values and moments."""
    before = old.layout
    rules = before.rules if rules is None else rules
    outline = Outline(before.unflatten(plain_leaves(before, old.arrays)))
    layout = plan(outline, trainable, frozen, rules, masters=before.masters, reselecting=True)
    was = {leaf.position: leaf for leaf in before.trained}
    alike = {
        leaf.position: was[leaf.position].free
        for leaf in layout.trained
        if leaf.position in was and _identity(before, was[leaf.position]) == _identity(layout, leaf)
    }
    free = {p.leaf.position: p.leaf.free for p in layout.parameters}
    staying = intersection_by_leaf(alike, free)
    held = {p.key: (p.pick, array) for p, array in zip(before.parameters, old.arrays, strict=True)}
    layout, altered = _unmerged(old, layout, staying, outline.leaves)
    arrays = initial_arrays(layout, outline.leaves, staying)
    for i, parameter in enumerate(layout.parameters):
        if parameter.leaf.position in staying:
            pick, values = held[parameter.key]
            arrays[i] = repack(parameter.full_shape, [pick], values, [parameter.pick], arrays[i])
    new = dataclasses.replace(old, layout=layout, arrays=arrays, altered=altered)
    if _all_stay(before, free, staying):
        check_line_search(layout, new.opt_state)
        return new
    new = new.restarted()
    if not old.has_history():
        return new
    return new.with_annotated(
        carry.to_selection(old.annotated(), new.annotated(), staying, free, fresh)
    )


def _all_stay(before: Layout, free: Picks, staying: Picks) -> bool:
    was = {p.leaf.position: p.leaf.free for p in before.parameters}
    prints = ({p: fingerprint(pick) for p, pick in picks.items()} for picks in (was, free, staying))
    return next(prints) == next(prints) == next(prints)


def _identity(layout: Layout, leaf: TrainedLeaf) -> object:
    return leaf.form.identity(layout.rules, leaf.position)


def _unmerged(
    old: TrainState, layout: Layout, staying: Picks, merged: Sequence[Any]
) -> tuple[Layout, Picks]:
    """The planned `layout` with its codes, and no merge of the adapters that go on training."""
    kept, altered = list(merged), old.altered_so_far()
    for leaf in (leaf for leaf in old.layout.trained if leaf.form.keeps_base):
        position = leaf.position
        base, going_on = expanded(old.layout.kept[position]), staying.get(position, False)
        stopping = difference(leaf.pick, going_on)
        # An adapter that has learnt nothing leaves even the sign of a zero as it was.
        if stopping is False or jnp.array_equal(base, merged[position], equal_nan=True):
            kept[position] = base
            continue
        if position in layout.codes and position in old.layout.codes:
            raise ValueError(
                f"The adapter of {quoted(layout.names[position])} would be merged into a leaf that "
                "is quantised, whose rounding would undo most of what it learnt.\n  Go on training "
                "that adapter; or pass a `via` in which the leaf is not quantised, to keep its "
                "merged value."
            )
        if going_on is not False:
            kept[position] = put(going_on, kept[position], take(going_on, base))
        altered[position] = union(altered.get(position, False), stopping)
    for position, codes in old.layout.codes.items():
        if position not in layout.codes or layout.codes[position].kind != codes.kind:
            altered[position] = True  # It keeps a rounding that the first model did not have.
    plain = {p: kept[p] for p, x in enumerate(layout.kept) if x is not None and not is_codes(x)}
    return with_codes(layout.replacing(plain), kept, old.layout.codes), altered


def with_model(old: TrainState, model: PyTree) -> TrainState:
    """The state with another model's values. An unchanged element keeps its master."""
    before, outline = old.layout, outline_to_train(model)
    _check_like(before, outline)
    rules, current = before.rules, plain_leaves(before, old.arrays)
    layout = plan(outline, before.selection(), False, rules, masters=before.masters)
    was, now = ({p.leaf.position for p in x.parameters} for x in (before, layout))
    if odd := [layout.names[position] for position in sorted(was ^ now)]:
        raise ValueError(
            f"In the new model, {quoted_list(odd)} is not shared or trainable as it is in the "
            "trainer's. Start from `trainer.model`, or make a new Trainer."
        )
    changes = list(map(differing, current, outline.leaves))
    unchanged = {p: codes for p, codes in before.codes.items() if changes[p] is False}
    layout = with_codes(layout, outline.leaves, unchanged)
    same = {
        position: difference(leaf.free, leaf.form.affected(site, changes[position]))
        for leaf, (position, site) in zip(layout.trained, layout.sites.items(), strict=True)
    }
    arrays = initial_arrays(layout, outline.leaves, same)
    for i, (parameter, values) in enumerate(zip(layout.parameters, old.arrays, strict=True)):
        if (pick := same[parameter.leaf.position]) is not False:
            values = take(within(parameter.pick, pick), on_host(values))
            arrays[i] = repack(parameter.full_shape, [pick], values, [parameter.pick], arrays[i])
        if arrays[i].dtype == old.arrays[i].dtype:
            arrays[i] = placed_like(old.arrays[i], arrays[i])
    layout = with_snapshots(
        layout.keeping(list(map(_on_devices_of, before.kept, layout.kept))), before.kept
    )
    altered = union_by_leaf(old.altered, dict(enumerate(changes)))
    new = dataclasses.replace(old, layout=layout, arrays=arrays, altered=altered)
    if layout.outline == before.outline:
        return new
    # Other static fields, as after NNX's `eval()`, must be in the moments' structure too.
    treedef = jax.tree.structure(new.restarted().opt_state)
    return dataclasses.replace(new, opt_state=treedef.unflatten(jax.tree.leaves(old.opt_state)))


def _on_devices_of(old: Any, new: Any) -> Any:
    if is_codes(old) and jax.tree.structure(old) == jax.tree.structure(new):
        return jax.tree.map(_on_devices_of, old, new)
    sharding = committed_sharding(old)
    return on_devices(new, sharding) if sharding and not committed_sharding(new) else new


def _check_like(layout: Layout, model: Outline) -> None:
    if adapted := [quoted(layout.names[x.position]) for x in layout.trained if x.form.keeps_base]:
        raise ValueError(
            f"A new `model` cannot say what the adapter of {listed(adapted)} should be. "
            "Call replace(params=...) instead, starting from `trainer.params`."
        )
    if model.names != layout.names:
        odd = sorted(set(model.names) ^ set(layout.names))
        raise ValueError(
            f"The new model and the trainer's differ in {quoted_list(odd)}. Start "
            "from `trainer.model`, or make a new Trainer."
        )
    for name, shape, leaf in zip(layout.names, layout.outline.shapes, model.leaves, strict=True):
        if shape != shape_of(leaf):
            raise ValueError(
                f"In the new model, {quoted(name)} is {describe(leaf)}, and the trainer's has "
                f"shape {shape}. Keep the shapes, or make a new Trainer."
            )
    for position, *_ in layout.trained:
        if not is_inexact_array_like(leaf := model.leaves[position]):
            raise ValueError(
                f"In the new model, {quoted(model.names[position])} is {describe(leaf)}, which "
                "cannot train. Cast it to a floating dtype, or freeze it first with `reselect`."
            )


def differing(old: Any, new: Any) -> Pick:
    """The elements of two leaves of one shape whose bits differ."""
    if old is new:
        return False
    if all(map(is_codes, (old, new))):
        pairs = zip(*map(jax.tree.leaves, (old, new)), strict=True)
        return any(differing(*pair) is not False for pair in pairs)
    if not (is_array(old) and is_array(new)) or old.dtype != new.dtype:
        return True
    if is_key(old):
        return differing(jax.random.key_data(old), jax.random.key_data(new)) is not False
    a, b = (np.ascontiguousarray(on_host(x))[..., None].view(np.uint8) for x in (old, new))
    mask = (a != b).any(-1).reshape(old.shape)
    return Grid.from_mask(tuple(old.shape), np.asarray(mask)).to_region()
