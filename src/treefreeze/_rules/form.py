"""How the arrays of `params` stand for one leaf."""

import dataclasses
import functools
import types
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from treefreeze._regions.picks import Pick
from treefreeze._regions.region import Packed, Region
from treefreeze._tree.flatten import hashable_key
from treefreeze._tree.leaves import at_least_float32
from treefreeze._types import Operand, PyTree, Shape


class Site(NamedTuple):
    """A leaf that trains, as a rule sees it.

    Attributes:
        name: Its name.
        shape: Its shape.
        dtype: Its dtype in JAX.
        pick: The elements that train.
        free: Those of them that follow no tie.
        masters: Whether `params` holds narrow floats as float32.
    """

    name: str
    shape: Shape
    dtype: Any
    pick: Pick
    free: Pick
    masters: bool

    def dtype_in_params(self, dtype: DTypeLike) -> np.dtype:
        return at_least_float32(dtype) if self.masters else np.dtype(dtype)


class Part(NamedTuple):
    """One of a leaf's arrays in `params`.

    Attributes:
        path: Its name under the leaf's. Empty if it stands in the leaf's own place.
        full_shape: The shape that it would have if all of the leaf trained.
        pick: What it holds of that.
        dtype: Its dtype.
    """

    path: str
    full_shape: Shape
    pick: Pick
    dtype: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """The plain form, in which `params` holds the free elements. A rule may give a leaf another.

    Attributes:
        keeps_base: Whether the leaf stays in the `Rest`, and the arrays only adapt it.
    """

    keeps_base: ClassVar[bool] = False

    @property
    def kind(self) -> str:
        """The name of the rule that made this form. Empty if `params` is in the model's units."""
        return ""

    def parts(self, site: Site) -> list[Part]:
        if site.free is False:
            return []
        return [Part("", site.shape, site.free, site.dtype_in_params(site.dtype))]

    def node(self, arrays: Sequence[Any], free: Pick) -> PyTree:
        """What stands in the leaf's place in `params`."""
        return Packed(arrays[0]) if isinstance(free, Region) else arrays[0]

    def start(self, rules: Sequence[Any], site: Site, values: Any, known: Pick) -> list[Array]:
        """The first arrays, from the free `values`; or from the leaf, if the form keeps that.

        The caller will overwrite the `known` elements, so those need not obey the rule.
        """
        return [values]

    def values(self, arrays: Sequence[Operand]) -> Any:
        """The free elements, packed. A form that keeps the base gives its arrays as they are."""
        return arrays[0]

    def log_det(self, rules: Sequence[Any], site: Site, arrays: Sequence[Operand]) -> Any:
        """The logarithm of the factor by which `values` stretches volumes at these arrays."""
        return 0.0

    def identity(self, rules: Sequence[Any], position: int) -> object:
        """A key that is equal in two splits if the arrays mean the same in both."""
        return None

    def share(self, pick: Region, full_shape: Shape) -> Pick | None:
        """What stands for `pick` of the leaf in an array of `full_shape`, if anything does."""
        return pick if full_shape == pick.shape else None

    def affected(self, site: Site, changes: Pick) -> Pick:
        """The elements whose free numbers must be found again, once these have new values."""
        return changes

    def within(self, rules: Sequence[Any], site: Site, low: Array, high: Array) -> "Form":
        """This form, for free elements that have these limits."""
        return self

    def limits(self, low: Array, high: Array) -> tuple[Array, Array]:
        """The limits that `within` was given, as those of the array."""
        return low, high


def definition(value: Any, outer: tuple[int, ...] = ()) -> object:
    """A function's key. It stays equal when the `def` or `lambda` runs again on equal values."""
    if id(value) in outer:  # It is recursive.
        return outer.index(id(value))
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        defaults = value.__defaults__, value.__kwdefaults__
        parts = value.__code__, id(value.__globals__), defaults, cells
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, tuple | list | dict):
        parts = value.items() if isinstance(value, dict) else value
    else:
        return hashable_key(value)
    return type(value), [definition(part, (*outer, id(value))) for part in parts]
