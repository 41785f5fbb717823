"""What the rules of `via=` share."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from treefreeze._errors import quoted
from treefreeze._regions.picks import Pick, flat_indices
from treefreeze._specs.selection import Selection
from treefreeze._specs.spec import Spec
from treefreeze._types import Shape


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Rule(abc.ABC):
    """How some elements train: what `low_rank`, `tied`, `bounded` and `mapped` return.

    A rule selects nothing. Pass one, or a list of them, as `via=`.
    """

    __module__ = "treefreeze"

    _specs: tuple[Spec, ...]

    @abc.abstractmethod
    def _kind(self) -> str:
        """The name of the function that made this rule."""

    def _resolved(self, selections: tuple[Spec, ...]) -> Any:
        """The form that a `Rest` keeps: its specs resolved, and its numbers JAX arrays."""
        return dataclasses.replace(self, _specs=selections)

    def __repr__(self) -> str:
        return f"{self._kind()}({', '.join(map(repr, self._specs))})"


# `Any` leaves the refusal of other things to `as_rules`, whose message is better.
Via: TypeAlias = Rule | Sequence[Rule] | Any


def as_rules(via: Any) -> tuple[Rule, ...]:
    rules = tuple(via) if isinstance(via, list | tuple) else (via,)
    for rule in rules:
        if not isinstance(rule, Rule):
            raise TypeError(
                "`via` takes a rule from low_rank, tied, bounded or mapped, or a list of them, "
                f"not {rule!r}. To choose what trains, use `trainable` and `frozen`."
            )
    return rules


def reach_of(rule: Rule) -> list[tuple[Pick, ...]]:
    """For each spec of a resolved rule, what it selects of each leaf."""
    return [spec._picks for spec in rule._specs if isinstance(spec, Selection)]


def element_name(name: str, shape: Shape, flat_index: Any) -> str:
    """A label such as `peaks[1, 0]`, from the element's row-major position."""
    return f"{name}{list(map(int, np.unravel_index(flat_index, shape)))}" if shape else name


def first_element(name: str, shape: Shape, pick: Pick, flags: np.ndarray) -> tuple[str, int]:
    """The quoted name and the packed position of the first flagged element that is picked."""
    place = int(np.argmax(flags))
    flat_index = place if pick is True else flat_indices(pick, shape)[place]
    return quoted(element_name(name, shape, flat_index)), place
