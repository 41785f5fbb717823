"""Working out a layout from specs and rules. It needs no values, unless a spec does."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from treefreeze._errors import SelectionError, listed, quoted, warn
from treefreeze._regions.arrays import mesh_sharding
from treefreeze._regions.picks import (
    Pick,
    Picks,
    difference_by_leaf,
    intersection,
    intersection_by_leaf,
    union,
    within,
)
from treefreeze._regions.region import Points, gather_map
from treefreeze._rules.bounded import BoundedRule, check_fits
from treefreeze._rules.low_rank import Factoring, LowRankRule, factoring
from treefreeze._rules.mapped import MappedPart, MappedRule
from treefreeze._rules.rule import Rule
from treefreeze._rules.tied import TiedRule, Ties
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.resolve import check_reach, concrete, resolve_trainable
from treefreeze._specs.selection import selection_of
from treefreeze._specs.spec import Spec, named_and_excluded
from treefreeze._split.layout import Layout, TrainedLeaf
from treefreeze._tree.leaves import is_array, is_number
from treefreeze._tree.outline import Outline, Role

_MAY_OVERLAP = [{TiedRule, BoundedRule}, {TiedRule, MappedRule}, {BoundedRule}]


def plan(
    outline: Outline,
    trainable: SpecLike,
    frozen: SpecLike,
    rules: Sequence[Rule],
    *,
    masters: bool = False,
    allow_empty: bool = False,
    reselecting: bool = False,
) -> Layout:
    """The layout of a split.

    `allow_empty` lets nothing train, as a report must. When `reselecting`, a low-rank rule may
    reach nothing that trains.
    """
    planner = _Planner(outline, rules)
    trained = planner.select(trainable, frozen, allow_empty)
    factorings = planner.factorings(trained, allow_empty or reselecting)
    if trainable is True and factorings and not allow_empty:
        planner.warn_of_full_training(trained)
    leaves = planner.describe(trained, factorings)
    return _layout(outline, outline.blank(), leaves, planner.resolved, masters)


def plan_picks(outline: Outline, picks: Sequence[Pick]) -> Layout:
    """The layout for resolved picks, in which each place of a shared variable is its own leaf."""
    trained = [
        TrainedLeaf(position, _dtype(outline.leaves[position]), pick)
        for position, pick in enumerate(picks)
        if pick is not False
    ]
    return _layout(outline, outline.blank(sharing=False), trained, (), masters=False)


def _layout(
    outline: Outline,
    blank: Outline,
    trained: list[TrainedLeaf],
    rules: Sequence[Rule],
    masters: bool,
) -> Layout:
    whole = {leaf.position for leaf in trained if leaf.pick is True and not leaf.factoring}
    gone = whole | blank.aliases.keys()
    kept = [None if position in gone else leaf for position, leaf in enumerate(outline.leaves)]
    numbers = tuple(
        p for p, leaf in enumerate(kept) if is_number(leaf) and outline.roles[p] is Role.PARAMETER
    )
    return Layout(blank, kept, trained, rules, masters, numbers)


def _dtype(leaf: Any) -> DTypeLike:
    return leaf.dtype if is_array(leaf) else jnp.result_type(leaf)


def _as_argument(pick: Pick | None) -> Any:
    """Put scattered indices on the device, so that compiled code takes them as arguments.

    They may be many, and may change from one selection to the next.
    """
    return pick.on_device() if isinstance(pick, Points) else pick


class _Planner:
    """A model, and what each rule's specs select of it."""

    def __init__(self, outline: Outline, rules: Sequence[Any]) -> None:
        self.outline, self.rules = outline, rules
        self.members = [[self._reach(rule, spec) for spec in rule._specs] for rule in rules]
        pairs = list(zip(rules, self.members, strict=True))
        self.resolved = [
            rule._resolved(tuple(selection_of(outline, picks) for picks in own))
            for rule, own in pairs
        ]
        ties = [(rule, members) for rule, members in pairs if isinstance(rule, TiedRule)]
        self.ties = Ties(ties, outline.names, outline.shapes)

    def _resolve(self, trainable: SpecLike, frozen: SpecLike, allow_empty: bool) -> Picks:
        outline, aliases = self.outline, self.outline.aliases
        picks = resolve_trainable(
            outline, trainable, frozen, aliases=aliases, allow_empty=allow_empty
        )
        pairs = enumerate(concrete(outline, picks))
        return {p: pick for p, pick in pairs if pick is not False and p not in aliases}

    def _reach(self, rule: Rule, spec: Spec) -> Picks:
        try:
            check_reach(self.outline, spec)
            return self._resolve(spec, False, allow_empty=True)
        except SelectionError as error:
            raise SelectionError(f"In {rule._kind()}: {error}") from None

    def select(self, trainable: SpecLike, frozen: SpecLike, allow_empty: bool) -> Picks:
        if not any(isinstance(rule, TiedRule) for rule in self.rules):
            return self._resolve(trainable, frozen, allow_empty)
        self._resolve(trainable, False, allow_empty)
        named, excluded = named_and_excluded(as_spec(trainable))
        offered = self.ties.closure(self._resolve(named, False, allow_empty=True))
        left = self._resolve(
            selection_of(self.outline, offered) - excluded, frozen, allow_empty=True
        )
        trained = difference_by_leaf(offered, self.ties.closure(difference_by_leaf(offered, left)))
        if not trained and not allow_empty:
            raise SelectionError(
                f"Nothing to train: frozen={frozen!r} covers all that trainable={trainable!r} "
                "selects, since to freeze one member of a tie freezes them all. Freeze less."
            )
        return trained

    def factorings(self, trained: Picks, allow_empty: bool) -> dict[int, Factoring]:
        result, names, shapes = {}, self.outline.names, self.outline.shapes
        for index, (rule, members) in enumerate(zip(self.rules, self.members, strict=True)):
            if not isinstance(rule, LowRankRule):
                continue
            reached = intersection_by_leaf(members[0], trained)
            shown = listed([quoted(names[position]) for position in members[0]]) or "nothing"
            if not (reached or rule.optional or allow_empty):
                raise SelectionError(
                    f"{rule!r} reaches nothing that trains: it has {shown}. A rule selects "
                    "nothing, so name its leaves in `trainable` too."
                )
            if members[0] and not any(rule.adapts(shapes[position]) for position in members[0]):
                raise ValueError(
                    f"{rule!r} reaches no matrix: with stacked={rule.stacked}, it has only vectors "
                    f"in {shown}. Name a matrix, or lower `stacked`."
                )
            for p, pick in reached.items():
                if rule.adapts(shapes[p]):
                    result[p] = factoring(rule, index, names[p], shapes[p], pick, trained[p])
        return result

    def warn_of_full_training(self, trained: Picks) -> None:
        ruled = {position for members in self.members for picks in members for position in picks}
        if others := [quoted(self.outline.names[p]) for p in trained if p not in ruled]:
            warn(
                f"`trainable` is True, so beside the low-rank factors these train in full: "
                f"{listed(others)}. A rule selects nothing: pass its spec as `trainable` too. To "
                "train them all, write trainable=is_parameter."
            )

    def describe(self, trained: Picks, factorings: dict[int, Factoring]) -> list[TrainedLeaf]:
        governed = self._governed(trained)
        followers = self.ties.followers(trained)
        result = []
        for position, pick in trained.items():
            untied, sources = followers.get(position, (None, None))
            free = pick if untied is None else untied
            dtype = _dtype(self.outline.leaves[position])
            mappings = []
            for index, own in governed[position]:
                rule = self.resolved[index]
                if isinstance(rule, BoundedRule) and position in self.members[index][0]:
                    name, shape = self.outline.names[position], self.outline.shapes[position]
                    check_fits(self.rules[index], name, shape, dtype)
                elif isinstance(rule, MappedRule) and (own := intersection(own, free)) is not False:
                    mappings.append(MappedPart(index, within(free, own)))
            for source in sources.positions if sources else ():
                self._check_same_kind(position, source)
            places = gather_map(pick) if isinstance(pick, Points) else None
            with jax.ensure_compile_time_eval():
                places = None if places is None else jnp.asarray(places)
            picks = _as_argument(pick), _as_argument(untied)
            sharding = mesh_sharding(self.outline.leaves[position]) if sources else None
            how = sources, tuple(mappings), factorings.get(position), places, sharding
            result.append(TrainedLeaf(position, dtype, *picks, *how))
        return result

    def _check_same_kind(self, *positions: int) -> None:
        if len({jnp.iscomplexobj(self.outline.leaves[p]) for p in positions}) > 1:
            names = " and ".join(quoted(self.outline.names[p]) for p in positions)
            raise ValueError(f"{names} are tied, but only one is complex. Give them one dtype.")

    def _governed(self, trained: Picks) -> dict[int, list[tuple[int, Pick]]]:
        """For each leaf, the index of each rule that governs some of it, with those elements."""
        governed = collections.defaultdict(list)
        for index, (rule, members) in enumerate(zip(self.rules, self.members, strict=True)):
            reached: Picks = {}
            for position, pick in itertools.chain(*(picks.items() for picks in members)):
                if not isinstance(rule, LowRankRule) or rule.adapts(self.outline.shapes[position]):
                    reached[position] = union(reached.get(position, False), pick)
            for position, pick in intersection_by_leaf(self.ties.closure(reached), trained).items():
                governed[position].append((index, pick))
        for position, own in governed.items():
            for (i, left), (j, right) in itertools.combinations(own, 2):
                kinds = {type(self.rules[i]), type(self.rules[j])}
                if kinds not in _MAY_OVERLAP and intersection(left, right) is not False:
                    raise ValueError(
                        f"{self.rules[i]!r} and {self.rules[j]!r} both reach "
                        f"{quoted(self.outline.names[position])}.\n  Only a tie with bounds or "
                        "with a map, and bounds with bounds, may share elements. Take one spec "
                        "from the other with `-`, or list all the members of a tie in one `tied`."
                    )
        return governed
