"""Working out a layout from specs and rules. It needs no values, unless a spec does."""

import collections
import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from treefreeze._errors import SelectionError, quoted, quoted_list, warn
from treefreeze._regions.arrays import mesh_sharding
from treefreeze._regions.picks import (
    Pick,
    Picks,
    as_argument,
    difference,
    difference_by_leaf,
    intersection,
    union,
    union_by_leaf,
)
from treefreeze._regions.region import Points, gather_map
from treefreeze._rules.derived import Derivation
from treefreeze._rules.rule import Plan, Rule, governed_by
from treefreeze._rules.tied import TiedRule, Ties
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.reach import Reach, reach
from treefreeze._specs.resolve import claim_parameters, resolve_among, trainable_picks
from treefreeze._specs.selection import selection_of
from treefreeze._specs.spec import Query, named_and_excluded
from treefreeze._split.layout import Layout, SplitSelection, TrainedLeaf
from treefreeze._split.limits import with_limits
from treefreeze._tree import containers
from treefreeze._tree.leaves import dtype_of, is_number
from treefreeze._tree.outline import Outline, Role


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
    """The layout of a split. Its codes are abstract until `with_codes` fills them in.

    `allow_empty` lets nothing train, as a report must. When `reselecting`, an adapter may reach
    nothing that trains.
    """
    claim_parameters(outline, as_spec(trainable))
    query = Query(outline, range(len(outline.leaves)), aliases=outline.aliases)
    reaches = [_reaches(query, rule) for rule in rules]
    resolved = [rule._resolved(own) for rule, own in zip(rules, reaches, strict=True)]
    governed = [governed_by(rule, outline.shapes) for rule in resolved]
    tied = [(x, own) for x, own in zip(rules, reaches, strict=True) if isinstance(x, TiedRule)]
    ties = Ties(tied, outline.shapes)
    computed = {i: governed[i] for i, rule in enumerate(rules) if rule._computes}
    if tied or computed:
        trained, computing = _select(outline, trainable, frozen, ties, computed, allow_empty)
    else:
        trained, computing = (
            trainable_picks(outline, trainable, frozen, allow_empty=allow_empty),
            {},
        )
    if trainable is True and not (allow_empty or reselecting):
        _warn_of_module_floats(outline, frozen)
    leaves = _describe(outline, trained, ties)
    sites = {leaf.position: leaf.site(outline, masters) for leaf in leaves} if rules else {}
    may_idle = allow_empty or reselecting
    draft = Plan(outline, rules, reaches, governed, sites, computing, ties.closure, may_idle)
    for index, rule in sorted(enumerate(rules), key=lambda pair: pair[1]._encodes):
        rule._plan(draft, index)
    if trainable is True and not allow_empty and any(x.keeps_base for x in draft.forms.values()):
        _warn_of_full_training(draft)
    leaves = [leaf._replace(form=draft.forms.get(leaf.position, leaf.form)) for leaf in leaves]
    layout = _layout(outline, outline.blank(), leaves, draft.derivations, resolved, masters)
    return with_limits(layout.replacing(draft.codes))


def plan_picks(outline: Outline, picks: Sequence[Pick]) -> Layout:
    """The layout for resolved picks, in which each place of a shared variable is its own leaf."""
    trained = [
        TrainedLeaf(position, dtype_of(outline.leaves[position]), pick)
        for position, pick in enumerate(picks)
        if pick is not False
    ]
    return _layout(outline, outline.blank(sharing=False), trained, (), (), masters=False)


def _layout(
    outline: Outline,
    blank: Outline,
    trained: list[TrainedLeaf],
    derivations: Sequence[Derivation],
    rules: Sequence[Rule],
    masters: bool,
) -> Layout:
    gone = {leaf.position for leaf in trained if leaf.pick is True and not leaf.form.keeps_base}
    gone |= {x.position for x in derivations if x.pick is True} | blank.aliases.keys()
    kept = [None if position in gone else leaf for position, leaf in enumerate(outline.leaves)]
    numbers = tuple(
        p for p, leaf in enumerate(kept) if is_number(leaf) and outline.roles[p] is Role.PARAMETER
    )
    return Layout(blank, kept, trained, derivations, rules, masters, numbers)


def _reaches(query: Query, rule: Rule) -> tuple[Reach, ...]:
    try:
        return tuple(reach(query, spec) for spec in rule._specs)
    except SelectionError as error:
        raise SelectionError(f"In {rule._kind}: {error}") from None


def _select(
    outline: Outline,
    trainable: SpecLike,
    frozen: SpecLike,
    ties: Ties,
    computed: dict[int, Picks],
    allow_empty: bool,
) -> tuple[Picks, dict[int, list[tuple[int, Pick]]]]:
    """What trains and what is computed, where some elements follow others without being named."""

    def resolve(spec: SpecLike, frozen: SpecLike = False) -> Picks:
        return trainable_picks(outline, spec, frozen, allow_empty=True)

    trainable_picks(outline, trainable, False, allow_empty=allow_empty)
    named, excluded = named_and_excluded(as_spec(trainable))
    offered, following = ties.closure(resolve(named)), union_by_leaf(*computed.values())
    for term, is_added in named._terms():
        if is_added and isinstance(term, SplitSelection):
            following = difference_by_leaf(following, term.held)
    offered = union_by_leaf(offered, following)
    left = resolve(selection_of(outline, offered) - excluded, frozen)
    changing = difference_by_leaf(offered, ties.closure(difference_by_leaf(offered, left)))
    computing, taken = collections.defaultdict(list), {}
    for index, picks in reversed(computed.items()):
        for p, pick in picks.items():
            own = difference(intersection(pick, changing.get(p, False)), taken.get(p, False))
            if own is not False:
                computing[p].append((index, own))
                taken[p] = union(taken.get(p, False), own)
    trained = dict(sorted(difference_by_leaf(changing, taken).items()))
    if not trained and not allow_empty:
        raise SelectionError(
            f"Nothing to train: all that trainable={trainable!r} selects is derived, or is covered "
            f"by frozen={frozen!r}, since to freeze one member of a tie freezes them all. Name the "
            "elements that others follow, or freeze less."
        )
    return trained, dict(computing)


def _describe(outline: Outline, trained: Picks, ties: Ties) -> list[TrainedLeaf]:
    """Each leaf that trains, still in the plain form."""
    followers, result = ties.followers(trained), []
    for position, pick in trained.items():
        leaf, (untied, sources) = outline.leaves[position], followers.get(position, (None, None))
        for source in sources.positions if sources else ():
            _check_same_kind(outline, position, source)
        places: Any = gather_map(pick) if isinstance(pick, Points) else None
        with jax.ensure_compile_time_eval():
            places = None if places is None else jnp.asarray(places)
        fields = position, dtype_of(leaf), as_argument(pick), as_argument(untied), sources
        sharding = mesh_sharding(leaf) if sources else None
        result.append(TrainedLeaf(*fields, places=places, sharding=sharding))
    return result


def _check_same_kind(outline: Outline, *positions: int) -> None:
    if len({jnp.iscomplexobj(outline.leaves[p]) for p in positions}) > 1:
        names = " and ".join(quoted(outline.names[p]) for p in positions)
        raise ValueError(f"{names} are tied, but only one is complex. Give them one dtype.")


def _warn_of_module_floats(outline: Outline, frozen: SpecLike) -> None:
    """Warn of the floats in modules, such as a kernel's scale, that might be meant to train."""
    if Role.HYPERPARAMETER not in outline.roles:
        return
    owners = {}  # The walk meets the innermost module last.
    for node in outline.root.walk():
        if containers.holds_hyperparameters(node.value):
            owners.update(dict.fromkeys(node.positions, node.value))
    floats = [p for p, role in enumerate(outline.roles) if role is Role.HYPERPARAMETER]
    floats = [p for p in floats if not containers.is_equinox_layer(owners[p])]
    with contextlib.suppress(AttributeError, TypeError):  # a predicate that expects an array
        picks = resolve_among(outline, as_spec(frozen), floats)
        floats = [position for position in floats if picks[position] is False]
    if floats:
        warn(
            f"{quoted_list(outline.names[p] for p in floats)} will not train: a Python float in a "
            "module counts as a setting. To train one, make it an array with jnp.asarray. To leave "
            "them as they are, write trainable=is_parameter."
        )


def _warn_of_full_training(draft: Plan) -> None:
    ruled = {position for reaches in draft.reaches for own in reaches for position in own.picks}
    if others := [site.name for position, site in draft.sites.items() if position not in ruled]:
        warn(
            f"`trainable` is True, so beside the adapters these train in full: "
            f"{quoted_list(others)}. A rule selects nothing: pass its spec as `trainable` too. To "
            "train them all, write trainable=is_parameter."
        )
