"""Splitting a trainer's model anew, for another selection or other values, and losing nothing."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from treefreeze._elements.grid import Grid
from treefreeze._elements.picks import (
    Pick,
    difference,
    fingerprint,
    intersection,
    put,
    take,
    union,
    within,
)
from treefreeze._elements.repack import repack
from treefreeze._errors import listed, quoted
from treefreeze._optimizers import carry
from treefreeze._specs.coerce import SpecLike
from treefreeze._split.layout import Layout, Trained
from treefreeze._split.planning import plan
from treefreeze._split.rest import plain_leaves
from treefreeze._split.rule import Rule, reach_of
from treefreeze._split.values import initial_arrays, misfit_of_maps
from treefreeze._trainer.contents import (
    Contents,
    check_line_search,
    outline_to_train,
    with_snapshots,
)
from treefreeze._trainer.placement import placed_like
from treefreeze._trees.flatten import PyTree
from treefreeze._trees.leaves import (
    committed_sharding,
    describe,
    is_array,
    is_key,
    on_host,
    shape_of,
)
from treefreeze._trees.outline import Outline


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
