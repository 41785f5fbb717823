"""Resolving a spec against a tree, into a pick for each leaf. No later code looks inside one."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from treefreeze._errors import SelectionError, listed, quoted
from treefreeze._regions.picks import Draft, Pick, Picks, TracedPick, both, to_region
from treefreeze._specs.coerce import Branch, Prefix, SpecLike, as_spec
from treefreeze._specs.locators import Locator
from treefreeze._specs.predicates import is_parameter
from treefreeze._specs.selection import Selection
from treefreeze._specs.spec import Query, Spec
from treefreeze._tree.containers import would_train
from treefreeze._tree.flatten import replaced
from treefreeze._tree.leaves import describe, is_inexact_array_like, is_traced
from treefreeze._tree.outline import Outline, Role, remedies
from treefreeze._types import IsLeaf, PyTree


def select(tree: PyTree, spec: SpecLike) -> Selection:
    """Resolve a spec against a tree, once.

    Use it to see what a spec selects, or to fix a mask that depends on values before `jit`.

    Args:
        tree: Any tree. It may be abstract, with `jax.ShapeDtypeStruct`s for its arrays.
        spec: A spec, or any `SpecLike`, such as a path pattern.

    Returns:
        A `Selection`, which has `.paths` and `.size`, and is itself a spec for like trees.

    Raises:
        SelectionError: The spec does not fit the tree, or a pattern in it matches nothing.

    Examples:
        >>> tree = {"bias": jnp.zeros(4), "table": jnp.zeros((100, 4))}
        >>> selection = tfz.select(tree, tfz.path("table") & tfz.index[-8:])
        >>> selection.paths, selection.size
        (('table',), 32)
    """
    outline = Outline(tree)
    return Selection(
        outline.names, outline.shapes, tuple(concrete(outline, resolve(outline, spec)))
    )


def resolve(
    outline: Outline, spec: SpecLike, aliases: Mapping[int, int] | None = None
) -> list[TracedPick]:
    """What a spec selects of each leaf.

    Args:
        outline: The tree.
        spec: The spec.
        aliases: Leaves that are one parameter, as a map from later positions to the first. They
            all get what the spec selects at every one of their places.
    """
    return _answer(as_spec(spec), Query(outline, range(len(outline.leaves)), aliases=aliases or {}))


def _answer(spec: Spec, query: Query) -> list[TracedPick]:
    """What a spec selects of each leaf in the query, which has all places of a shared one."""
    drafts = spec._pick(query)
    if query.aliases:
        own = {position: k for k, position in enumerate(query.positions)}
        pairs = [(k, own[query.aliases[p]]) for p, k in own.items() if p in query.aliases]
        for alias, first in pairs:
            drafts[first] = both(drafts[first], drafts[alias])
        for alias, first in pairs:
            drafts[alias] = drafts[first]
    return _to_regions(query, drafts)


def resolve_trainable(
    outline: Outline,
    trainable: SpecLike,
    frozen: SpecLike,
    *,
    aliases: Mapping[int, int] | None = None,
    allow_empty: bool = False,
) -> list[TracedPick]:
    """What `(is_parameter & trainable) - frozen` selects of each leaf.

    Args:
        outline: The model.
        trainable: The spec of that name.
        frozen: The spec of that name.
        aliases: Leaves that are one parameter, as a map from later positions to the first.
        allow_empty: Let specs that reach no parameter pass, as a report must.
    """
    trainable, frozen = as_spec(trainable), as_spec(frozen)
    claim_parameters(outline, trainable)
    query = Query(outline, range(len(outline.leaves)), aliases=aliases or {})
    picks = _answer((is_parameter & trainable) - frozen, query)
    if not allow_empty:
        _check_nothing_is_hidden(~frozen & trainable, query)
        _check_patterns_reach_parameters(trainable, query, " in `trainable`")
        if all(pick is False for pick in picks):
            raise SelectionError(f"Nothing to train: {_why_nothing(trainable, frozen, query)}")
    return picks


def claim_parameters(outline: Outline, trainable: Spec) -> None:
    """Give the role of a parameter to the floating state that `trainable` asks for by name."""
    query = Query(outline, range(len(outline.leaves)))
    claimed = [p for term, is_added in trainable._terms() if is_added for p in term._claims(query)]
    for position in claimed:
        if outline.roles[position] is Role.STATE and is_inexact_array_like(
            outline.leaves[position]
        ):
            outline.roles[position] = Role.PARAMETER


def trainable_picks(
    outline: Outline, trainable: SpecLike, frozen: SpecLike, *, allow_empty: bool
) -> Picks:
    """`resolve_trainable` for a split: with no traced mask, and a shared leaf only at its first."""
    aliases = outline.aliases
    picks = resolve_trainable(outline, trainable, frozen, aliases=aliases, allow_empty=allow_empty)
    pairs = enumerate(concrete(outline, picks))
    return {p: pick for p, pick in pairs if pick is not False and p not in aliases}


def reached_picks(query: Query, spec: Spec, *, is_resolved: bool) -> Picks:
    """Like `trainable_picks`, for a rule's spec. It asks only about the leaves that it must, since
    a model may have as many rules as leaves. One that `is_resolved` has only parameters."""
    _check_patterns_reach_parameters(spec, query, "")
    if (candidates := spec._candidates(query)) is not None:
        query = query.about(query.with_aliases(candidates))
    answers = _answer(spec if is_resolved else is_parameter & spec, query)
    picks = concrete(query.outline, answers, query.positions)
    pairs = zip(query.positions, picks, strict=True)
    return {p: pick for p, pick in pairs if pick is not False and p not in query.aliases}


def concrete(
    outline: Outline, picks: Sequence[Any], positions: Sequence[int] | None = None
) -> list[Pick]:
    """The same picks, after checking that none is a traced mask."""
    for position, pick in zip(positions or range(len(picks)), picks, strict=True):
        if not isinstance(pick, bool) and is_traced(pick):
            raise SelectionError(
                f"The mask for {quoted(outline.names[position])} is traced, so the number of "
                "selected elements is unknown.\n  Call `select(tree, spec)` outside `jit`, and "
                "use its result as the spec."
            )
    return list(picks)


def outline_for(tree: PyTree, spec: Spec, is_leaf: IsLeaf) -> Outline:
    """A tree's outline under `is_leaf`. As in Equinox, a prefix tree that goes deeper wins."""
    if is_leaf is None or not isinstance(spec, Prefix):
        return Outline(tree, is_leaf)
    pairs = spec._pair_with(Outline(tree).root)
    opened = {id(node.value): node for entry, node in pairs if isinstance(entry, Branch)}
    return Outline(tree, lambda value: id(value) not in opened and is_leaf(value))


def _to_regions(query: Query, drafts: list[Draft]) -> list[TracedPick]:
    picks: list[TracedPick] = []
    try:
        picks.extend(draft if type(draft) is bool else to_region(draft) for draft in drafts)
    except OverflowError as error:
        name = quoted(query.outline.names[query.positions[len(picks)]])
        raise SelectionError(f"Cannot select elements of {name}: {error}.") from None
    return picks


def _check_nothing_is_hidden(spec: Spec, query: Query) -> None:
    """Refuse to train a parameter that JAX cannot see, since it would silently stay as it is."""
    leaves = query.outline.leaves
    mutable = [p for p, role in enumerate(query.outline.roles) if role is Role.MUTABLE]
    hidden = [position for position in mutable if would_train(leaves[position])]
    picks: list[Draft] = [True] * len(hidden)
    with contextlib.suppress(AttributeError, TypeError):  # a predicate that expects an array
        picks = spec._pick(query.about(hidden)) if hidden else []
    if wanted := [p for p, pick in zip(hidden, picks, strict=True) if pick is not False]:
        raise SelectionError(
            f"Cannot train all that is asked for: {_explain_leaves(wanted, query)}\n  Or name it "
            "in `frozen`."
        )


def _check_patterns_reach_parameters(spec: Spec, query: Query, where: str) -> None:
    found = query.outline.roles
    for term, positive in spec._terms():
        if positive and isinstance(term, Locator) and not term.optional:
            for pattern, positions in term._reach(query):
                if not any(found[position] is Role.PARAMETER for position in positions):
                    raise SelectionError(
                        f"{pattern!r}{where} reaches no parameter: "
                        + _explain_leaves(sorted(positions), query)
                    )


def _why_nothing(trainable: Spec, frozen: Spec, query: Query) -> str:
    outline, found = query.outline, query.outline.roles
    kind = type(outline.tree).__name__
    if not outline.leaves:
        return f"this {kind} has no leaves."
    if Role.PARAMETER not in found:
        return f"this {kind} has no parameters: {_explain_leaves(query.positions, query)}"
    picks = _to_regions(query, (is_parameter & trainable)._pick(query))
    if any(pick is not False for pick in picks):
        return f"frozen={frozen!r} covers all that trainable={trainable!r} selects. Freeze less."
    parameters = [quoted(outline.names[p]) for p in query.positions if found[p] is Role.PARAMETER]
    near = (Role.HYPERPARAMETER, Role.OPAQUE, Role.MUTABLE, Role.NON_TRAINABLE)
    others = [p for p in query.positions if found[p] in near]
    note = f"\n  Not one: {_explain_leaves(others, query)}" if others else ""
    return (
        f"trainable={trainable!r} selects no element of a parameter. The parameters are "
        f"{listed(parameters)}.{note}"
    )


def _explain_leaves(positions: Sequence[int], query: Query) -> str:
    outline, found = query.outline, query.outline.roles
    # The leaves that have a remedy are the ones that the user meant to train.
    positions = sorted(positions, key=lambda p: not remedies([found[p]]))
    facts = [
        f"{quoted(outline.names[p])} ({describe(outline.leaves[p])}) is {found[p].value}"
        for p in positions
    ]
    return "\n  ".join([f"{listed(facts, 3)}.", *remedies(found[p] for p in positions)])


def resolve_among(outline: Outline, spec: Spec, positions: Sequence[int]) -> list[TracedPick]:
    """Like `resolve`, but the spec is asked only about the leaves at `positions`."""
    picks = list(map(to_region, spec._pick(Query(outline, positions))))
    return replaced([False] * len(outline.leaves), positions, picks)
