"""All that a trainer holds at one step, as plain values; and the ways to change it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from treefreeze._errors import listed, quoted, warn
from treefreeze._optim import carry, compat
from treefreeze._optim.carry import Memory
from treefreeze._optim.cohorts import Cohort
from treefreeze._optim.groups import initialising
from treefreeze._optim.slots import slots_of
from treefreeze._regions.grid import Grid
from treefreeze._regions.picks import (
    Pick,
    difference,
    fingerprint,
    intersection,
    put,
    repack,
    take,
    union,
    within,
)
from treefreeze._rules.rule import Rule, reach_of
from treefreeze._specs.coerce import SpecLike
from treefreeze._split.layout import Layout, Trained
from treefreeze._split.planning import plan
from treefreeze._split.values import (
    initial_arrays,
    limits_of,
    misfit_of_maps,
    plain_leaves,
    within_limits,
)
from treefreeze._trainer.placement import placed_like, snapshot
from treefreeze._tree import containers
from treefreeze._tree.flatten import PyTree
from treefreeze._tree.leaves import (
    as_strong_array,
    committed_sharding,
    describe,
    is_array,
    is_key,
    is_numeric,
    on_host,
    shape_of,
)
from treefreeze._tree.outline import Outline, Role, roles


@dataclasses.dataclass(frozen=True)
class Contents:
    """A run at one step.

    Attributes:
        optimizer: The optimiser.
        layout: The split.
        arrays: The leaves of `params`.
        state: What the loss updates by itself.
        opt_state: The optimiser's state.
        cohorts: The elements that are behind its step counts.
        altered: By position, the kept elements that may differ from the first model's.
        steps: How many steps were asked for.
        skipped: How many of them were not applied.
        has_given_opt_state: Whether the user has replaced the optimiser's state.
    """

    optimizer: Any
    layout: Layout
    arrays: list[Any]
    state: PyTree
    opt_state: Any
    cohorts: tuple[Cohort, ...] = ()
    altered: dict[int, Pick] = dataclasses.field(default_factory=dict)
    steps: int = 0
    skipped: int = 0
    has_given_opt_state: bool = False

    @property
    def remembers(self) -> bool:
        """Whether the optimiser's state may hold more than `init` would give again."""
        return self.steps > 0 or self.has_given_opt_state

    def memory(self) -> Memory:
        slots = slots_of(self.optimizer, self.opt_state, self.layout, self.arrays)
        return Memory(self.opt_state, slots, self.cohorts)

    def remembering(self, memory: Memory) -> "Contents":
        return dataclasses.replace(self, opt_state=memory.state, cohorts=memory.cohorts)

    def restarted(self) -> "Contents":
        """The same, with the optimiser's initial state."""
        with initialising(self.layout, self.arrays):
            opt_state = compat.init(self.optimizer, self.layout.as_params(self.arrays))
        check_line_search(self.layout, opt_state)
        return dataclasses.replace(self, opt_state=opt_state, cohorts=())


def outline_to_train(model: PyTree) -> Outline:
    """A model's outline, in which the counters of NNX layers are arrays, so that they can run."""
    outline = Outline(model)
    if not containers.nnx_objects(model):
        return outline
    found, leaves = roles(outline), list(outline.leaves)
    for position in in_nnx_objects(outline):
        if found[position] is Role.STATE and is_numeric(leaves[position]):
            leaves[position] = as_strong_array(leaves[position])
    return Outline(containers.shared_variables(model)[1](leaves))


def in_nnx_objects(outline: Outline) -> set[int]:
    """The positions of the leaves that model code may replace in place."""
    objects = (node for node in outline.root.walk() if containers.is_nnx_object(node.value))
    return {position for node in objects for position in node.positions}


def check_line_search(layout: Layout, opt_state: Any) -> None:
    searches = any("Linesearch" in name for name in compat.state_types(opt_state))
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


def with_params(old: Contents, params: PyTree) -> Contents:
    arrays = list(map(placed_like, old.arrays, old.layout.arrays_of(params)))
    return dataclasses.replace(old, arrays=within_limits(old.layout, arrays))


def after_new_values(new: Contents) -> Contents:
    """Deal with an optimiser that has its own copy of the values that were replaced."""
    copies = carry.copies_of_parameters(new.memory())
    if copies and not new.remembers:
        return new.restarted()
    if copies:
        warn(
            f"The optimiser keeps parameters of its own in {listed(copies)}, which may pull the "
            "new values back to the old. To start it afresh, pass "
            "opt_state=optimizer.init(params) to `replace` too."
        )
    return new


def with_optimizer(old: Contents, optimizer: Any, quietly: bool) -> Contents:
    new = dataclasses.replace(old, optimizer=optimizer).restarted()
    return new if quietly else new.remembering(carry.to_optimizer(old.memory(), new.memory()))


def with_opt_state(old: Contents, opt_state: Any, cohorts: Sequence[Cohort]) -> Contents:
    outline = Outline(old.opt_state)
    found = outline.counterparts(opt_state, "opt_state")
    for name, was, now in zip(outline.names, outline.leaves, found, strict=True):
        if shape_of(was) != shape_of(now):
            raise ValueError(
                f"In `opt_state`, {quoted(name)} is {describe(now)}, and the optimiser's is "
                f"{describe(was)}. Start from `trainer.opt_state`."
            )
    leaves = map(placed_like, map(as_strong_array, outline.leaves), found)
    opt_state = outline.treedef.unflatten(leaves)
    new = dataclasses.replace(old, opt_state=opt_state, has_given_opt_state=True)
    return new.remembering(carry.with_cohorts(new.memory(), cohorts))


def reselected(
    old: Contents, trainable: SpecLike, frozen: SpecLike, rules: Sequence[Rule], fresh: bool
) -> Contents:
    before = old.layout
    outline = Outline(before.unflatten(plain_leaves(before, old.arrays)))
    layout = plan(outline, trainable, frozen, rules, masters=before.masters, reselecting=True)
    was = {leaf.position: leaf for leaf in before.trained}
    staying = {
        leaf.position: intersection(was[leaf.position].free, leaf.free)
        for leaf in layout.trained
        if leaf.position in was and _form(before, was[leaf.position]) == _form(layout, leaf)
    }
    staying = {position: pick for position, pick in staying.items() if pick is not False}
    held = {parameter.key: pair for parameter, *pair in _held(before, old.arrays)}
    arrays = initial_arrays(layout, outline.leaves, staying)
    for i, parameter in enumerate(layout.parameters):
        if parameter.leaf.position in staying:
            picks, values = held[parameter.key]
            arrays[i] = repack(parameter.full_shape, picks, values, [parameter.pick], arrays[i])
    if (name := misfit_of_maps(layout, arrays, outline.leaves)) is not None:
        raise ValueError(
            f"The new selection would change the values of {quoted(name)}, because the function of "
            "its `mapped` mixes elements. Train or freeze that leaf whole."
        )
    layout, altered = _unmerged(old, layout, staying)
    new = dataclasses.replace(old, layout=layout, arrays=arrays, altered=altered)
    free = {p.leaf.position: p.leaf.free for p in layout.parameters}
    if _all_stay(before, free, staying):
        check_line_search(layout, new.opt_state)
        return new
    new = new.restarted()
    if not old.remembers:
        return new
    return new.remembering(carry.to_selection(old.memory(), new.memory(), staying, free, fresh))


def _held(layout: Layout, arrays: list[Any]) -> list[Any]:
    return [(p, [p.pick], array) for p, array in zip(layout.parameters, arrays, strict=True)]


def _all_stay(before: Layout, free: dict[int, Any], staying: dict[int, Any]) -> bool:
    was = {p.leaf.position: p.leaf.free for p in before.parameters}
    prints = ({p: fingerprint(pick) for p, pick in picks.items()} for picks in (was, free, staying))
    return next(prints) == next(prints) == next(prints)


def _form(layout: Layout, leaf: Trained) -> Any:
    """Equal for two splits in which a leaf's free numbers mean the same."""
    rules: Any = [layout.rules[mapping.rule] for mapping in leaf.mappings]
    maps = [(rule.forward, fingerprint(reach_of(rule)[0][leaf.position])) for rule in rules]
    return maps, leaf.factoring and leaf.factoring._replace(rule=0)


def _unmerged(old: Contents, layout: Layout, staying: dict[int, Any]) -> tuple[Layout, Any]:
    """Take the factors that go on training back out of the merged leaves that `layout` keeps."""
    kept, altered = list(layout.kept), dict(old.altered)
    for leaf in old.layout.trained:
        position = leaf.position
        going_on = staying.get(position, False) if leaf.factoring else False
        if going_on is not False:
            base = old.layout.kept[position]
            all_go_on = difference(leaf.pick, going_on) is False
            kept[position] = (
                base if all_go_on else put(going_on, kept[position], take(going_on, base))
            )
        altered[position] = union(altered.get(position, False), difference(leaf.pick, going_on))
    return layout.keeping(kept), altered


def with_model(old: Contents, model: PyTree) -> Contents:
    before, outline = old.layout, outline_to_train(model)
    _check_like(before, outline)
    rules, current = before.rules, plain_leaves(before, old.arrays)
    layout = plan(outline, before.selection(), False, rules, masters=before.masters)
    changes = list(map(differing, current, outline.leaves))
    same = {leaf.position: _unchanged(leaf, changes[leaf.position]) for leaf in layout.trained}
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
    altered = {p: union(old.altered.get(p, False), pick) for p, pick in enumerate(changes)}
    new = dataclasses.replace(old, layout=layout, arrays=arrays, altered=altered)
    if layout.structure == before.structure:
        return new
    # Other static fields, as after NNX's `eval()`, must be in the moments' structure too.
    treedef = jax.tree.structure(new.restarted().opt_state)
    return dataclasses.replace(new, opt_state=treedef.unflatten(jax.tree.leaves(old.opt_state)))


def _unchanged(leaf: Trained, changes: Pick) -> Pick:
    """The free elements that keep their values. A map of a whole leaf may mix all of them."""
    if (
        changes is not False
        and any(pick is True for _, pick in leaf.mappings)
        and leaf.free is True
    ):
        return False
    return difference(leaf.free, changes)


def _on_devices_of(old: Any, new: Any) -> Any:
    sharding = committed_sharding(old)
    return jax.device_put(new, sharding) if sharding and not committed_sharding(new) else new


def _check_like(layout: Layout, model: Outline) -> None:
    if adapted := [quoted(layout.names[x.position]) for x in layout.trained if x.factoring]:
        raise ValueError(
            f"A new `model` cannot say what the low-rank factors of {listed(adapted)} should be. "
            "Call replace(params=...) instead, starting from `trainer.params`."
        )
    if model.names != layout.names:
        odd = sorted(set(model.names) ^ set(layout.names))
        raise ValueError(
            f"The new model and the trainer's differ in {listed(list(map(quoted, odd)))}. Start "
            "from `trainer.model`, or make a new Trainer."
        )
    for name, shape, leaf in zip(layout.names, layout.structure.shapes, model.leaves, strict=True):
        if shape != shape_of(leaf):
            raise ValueError(
                f"In the new model, {quoted(name)} is {describe(leaf)}, and the trainer's has "
                f"shape {shape}. Keep the shapes, or make a new Trainer."
            )


def differing(old: Any, new: Any) -> Pick:
    """The elements of two leaves of one shape whose bits differ."""
    if old is new:
        return False
    if not (is_array(old) and is_array(new)) or old.dtype != new.dtype or is_key(old):
        return True
    a, b = (np.ascontiguousarray(on_host(x))[..., None].view(np.uint8) for x in (old, new))
    mask = (a != b).any(-1).reshape(old.shape)
    return Grid.from_mask(tuple(old.shape), np.asarray(mask)).to_region()
