"""What the rules of `via=` share. To add a rule, subclass `Rule` in a file of its own."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NoReturn, TypeAlias

import numpy as np
from jaxtyping import Array

from treefreeze._errors import quoted
from treefreeze._regions.picks import Pick, Picks, flat_indices, union_by_leaf
from treefreeze._rules.codes import Codes
from treefreeze._rules.form import Form, Site
from treefreeze._specs.reach import Reach
from treefreeze._specs.spec import Spec
from treefreeze._tree.outline import Outline
from treefreeze._types import PyTree, Shape


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Rule(abc.ABC):
    """How some elements train, or are kept: what `low_rank`, `adapted`, `quantized`, `tied`,
    `derived`, `bounded` and `mapped` return.

    A rule selects nothing. Pass one, or a list of them, as `via=`.
    """

    __module__ = "treefreeze"
    # The name of the function that makes such a rule.
    _kind: ClassVar[str]
    # Whether it computes the elements that it reaches, so that they are not in `params`.
    _computes: ClassVar[bool] = False
    # Whether it keeps the elements that it reaches within limits.
    _limits_values: ClassVar[bool] = False
    # Whether it says how frozen values are kept. Such a rule is planned once the forms are known.
    _encodes: ClassVar[bool] = False

    _specs: tuple[Spec, ...]

    def _resolved(self, reaches: tuple[Reach, ...]) -> Any:
        """The form that a `Rest` keeps: its specs resolved, and its numbers JAX arrays."""
        return dataclasses.replace(self, _specs=reaches)

    @property
    def _is_resolved(self) -> bool:
        """Whether it comes from an earlier split, which has given any advice about it."""
        return all(isinstance(spec, Reach) for spec in self._specs)

    def _governs(self, shape: Shape) -> bool:
        """Whether it applies to a leaf of this shape that its spec reaches."""
        return True

    def _plan(self, plan: "Plan", index: int) -> None:  # noqa: B027 (a rule need not add anything)
        """Check that this rule, the one at `index`, fits; and add its work to the plan."""

    def _limits(self, sites: Mapping[int, Site]) -> Iterator[tuple[int, Array, Array]]:
        """For each leaf that it limits: its position, and the limits of its `pick`, packed."""
        return iter(())

    def _stand_in(self, leaf: Any) -> PyTree:
        """A node with the names that `params` would have under a frozen leaf, if it has any."""
        return None

    def _label(self) -> str:
        """The rule in a few characters, for `summary` and `plot`."""
        return self._kind

    def _settings(self) -> str:
        """What a file records of it beside its reach. Files are compared by it: never reword it."""
        return ""

    def __repr__(self) -> str:
        return f"{self._kind}({', '.join(map(repr, self._specs))})"


@dataclasses.dataclass(frozen=True)
class Plan:
    """A split in the making. Each rule in turn adds to its `forms`, `derivations` and `codes`.

    Attributes:
        outline: The model.
        rules: The rules, as they were given.
        reaches: For each, its specs resolved.
        governed: For each, all that it applies to, frozen or not.
        sites: By position, the leaves that train.
        computing: By position, the index of each rule that computes some of a leaf, with those
            elements. Where two overlap, the later one has them.
        closure: Gives some elements, with all that is tied to them.
        may_idle: Whether a rule may reach nothing that trains.
        forms: By position, each form that is not the plain one.
        derivations: What is computed from the model once the forms have made it, in order.
        codes: By position, the abstract codes of each leaf that is to be kept as such.
    """

    outline: Outline
    rules: Sequence[Rule]
    reaches: Sequence[tuple[Reach, ...]]
    governed: Sequence[Picks]
    sites: Mapping[int, Site]
    computing: Mapping[int, list[tuple[int, Pick]]]
    closure: Callable[[Picks], Picks]
    may_idle: bool
    forms: dict[int, Form] = dataclasses.field(default_factory=dict)
    derivations: list[Any] = dataclasses.field(default_factory=list)
    codes: dict[int, Codes] = dataclasses.field(default_factory=dict)

    def others_at(self, index: int, position: int) -> Iterator[tuple[Rule, Pick]]:
        """Each rule but the one at `index` that says how some of a leaf trains, and what of it."""
        for i, picks in enumerate(self.governed):
            if i != index and position in picks and not self.rules[i]._encodes:
                yield self.rules[i], picks[position]

    def refuse_overlap(self, first: Rule, second: Rule, position: int, remedy: str) -> NoReturn:
        raise ValueError(
            f"{first!r} and {second!r} both reach {quoted(self.outline.names[position])}.\n  "
            f"{remedy}"
        )


# `Any` leaves the refusal of other things to `as_rules`, whose message is better.
Via: TypeAlias = Rule | Sequence[Rule] | Any


def as_rules(via: Any) -> tuple[Rule, ...]:
    rules = tuple(via) if isinstance(via, list | tuple) else (via,)
    for rule in rules:
        if not isinstance(rule, Rule):
            raise TypeError(
                "`via` takes a rule from low_rank, adapted, quantized, tied, derived, bounded or "
                f"mapped, or a list of them, not {rule!r}. To choose what trains, use `trainable` "
                "and `frozen`."
            )
    return rules


def reach_of(rule: Rule) -> list[tuple[Pick, ...]]:
    """For each spec of a resolved rule, what it selects of each leaf."""
    return [spec._picks for spec in rule._specs if isinstance(spec, Reach)]


def governed_by(rule: Any, shapes: Sequence[Any]) -> Picks:
    """All that a resolved rule applies to, in a model whose leaves have these shapes."""
    picks: Picks = {}
    for spec in rule._specs:
        picks = union_by_leaf(picks, spec.picks)
    return {position: pick for position, pick in picks.items() if rule._governs(shapes[position])}


def element_name(name: str, shape: Shape, flat_index: Any) -> str:
    """A label such as `peaks[1, 0]`, from the element's row-major position."""
    return f"{name}{list(map(int, np.unravel_index(flat_index, shape)))}" if shape else name


def first_element(name: str, shape: Shape, pick: Pick, flags: np.ndarray) -> tuple[str, int]:
    """The quoted name and the packed position of the first flagged element that is picked."""
    place = int(np.argmax(flags))
    flat_index = place if pick is True else flat_indices(pick, shape)[place]
    return quoted(element_name(name, shape, flat_index)), place


def failure(subject: str, error: Exception, remedy: str) -> ValueError:
    """The error for a user's function that raised `error` when a rule tried it."""
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    return ValueError(f"{subject}: {type(error).__name__}: {reason}.\n  {remedy}")
