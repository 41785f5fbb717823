"""Specs that select a leaf for what it is."""

import dataclasses
from collections.abc import Callable
from typing import Any, Final, NoReturn

import numpy as np

from treefreeze._errors import SelectionError, quoted
from treefreeze._regions.picks import Draft
from treefreeze._specs.spec import Query, Spec, display_name
from treefreeze._tree import leaves
from treefreeze._tree.outline import Role


def call_on(spec: Spec, function: Callable[[Any], Any], query: Query, position: int) -> Any:
    """Call a user's function on a leaf. If it fails, say on which."""
    value = query.outline.leaves[position]
    try:
        return function(value)
    except Exception as error:
        error.add_note(
            f"{spec!r} raised this for {quoted(query.outline.names[position])}, which is "
            f"{leaves.describe(value)}. In `a & b`, b is asked only about what a selects, "
            "as in `is_array & ...`."
        )
        raise


def as_bool(answer: Any, spec: Spec, query: Query, position: int) -> bool:
    """A predicate's answer about a leaf. Anything merely truthy is refused."""
    if isinstance(answer, bool):
        return answer
    remedy = "A predicate must return True or False."
    if leaves.is_array(answer) and answer.dtype == np.bool_:
        if answer.size != 1:
            remedy += " To select elements, pass the function to `mask`."
        elif leaves.is_traced(answer):
            remedy = "Its value is traced: resolve the spec with `select` before `jit`."
        else:
            return bool(answer)
    shown = repr(answer) if isinstance(answer, str | int) else leaves.describe(answer)
    name = quoted(query.outline.names[position])
    raise SelectionError(f"{spec!r} returned {shown} for {name}. {remedy}")


@dataclasses.dataclass(frozen=True, repr=False)
class _Leaf(Spec):
    predicate: Callable[[Any], Any]

    def _pick(self, query: Query) -> list[Draft]:
        return [
            as_bool(call_on(self, self.predicate, query, position), self, query, position)
            for position in query.positions
        ]

    def __repr__(self) -> str:
        return f"leaf({display_name(self.predicate)})"


def leaf(predicate: Callable[[Any], Any]) -> Spec:
    """Select the leaves for which `predicate(leaf)` is `True`.

    Args:
        predicate: A function from a leaf to a bool. It gets every leaf, strings and functions
            too, unless a spec before `&` leaves them out.

    Returns:
        A spec that selects those leaves whole.

    Examples:
        >>> tree = {"b": jnp.ones(2), "name": "net", "w": jnp.ones((2, 2))}
        >>> tfz.select(tree, tfz.is_array & tfz.leaf(lambda x: x.ndim == 1)).paths
        ('b',)
    """
    if not callable(predicate):
        raise TypeError(f"leaf() takes a function from a leaf to a bool, not {predicate!r}.")
    return _Leaf(predicate)


@dataclasses.dataclass(frozen=True, repr=False)
class Kind(Spec):
    """A spec that is also a plain predicate on one value."""

    _test: Callable[[Any], bool]

    def __call__(self, element: Any) -> bool:
        """Whether this spec selects `element`."""
        return self._test(element)

    def _pick(self, query: Query) -> list[Draft]:
        return list(map(self._test, map(query.outline.leaves.__getitem__, query.positions)))

    def __repr__(self) -> str:
        return self._test.__name__


@dataclasses.dataclass(frozen=True, repr=False)
class _IsParameter(Spec):
    def _pick(self, query: Query) -> list[Draft]:
        found = query.outline.roles
        return [found[position] is Role.PARAMETER for position in query.positions]

    def __call__(self, element: Any) -> NoReturn:
        raise TypeError(
            "is_parameter depends on where a leaf stands, so it cannot judge one value. Pass it "
            "to treefreeze as a spec, or use is_inexact_array_like."
        )

    def __repr__(self) -> str:
        return "is_parameter"


is_array: Final[Kind] = Kind(leaves.is_array)
"""JAX arrays, numeric NumPy arrays and scalars, and `jax.ShapeDtypeStruct`s."""

is_array_like: Final[Kind] = Kind(leaves.is_array_like)
"""Arrays, and Python's `bool`, `int`, `float` and `complex`."""

is_inexact_array: Final[Kind] = Kind(leaves.is_inexact_array)
"""Arrays of floats or complex numbers, including bfloat16 and float8."""

is_inexact_array_like: Final[Kind] = Kind(leaves.is_inexact_array_like)
"""Inexact arrays, and Python's `float` and `complex`."""

is_parameter: Final[Spec] = _IsParameter()
"""All that can train: inexact arrays and Python floats or complex numbers, with exceptions.

Python numbers inside an `equinox.Module` are hyperparameters, such as `Dropout.p`. And state is
not a parameter: `equinox.nn.State` and `StateIndex`, NNX variables other than `Param`, and
linen's `batch_stats` and `cache` beside `params`. Nor is anything in a `paramax.NonTrainable`.
"""
