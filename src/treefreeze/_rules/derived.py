"""Elements that are a function of the others."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from treefreeze._errors import quoted, quoted_list, warn
from treefreeze._regions.arrays import mesh_sharding, with_sharding
from treefreeze._regions.picks import (
    Pick,
    Picks,
    as_argument,
    fingerprint,
    flat_indices,
    intersection,
    packed_shape,
    take,
    union,
)
from treefreeze._regions.region import Block, Region
from treefreeze._rules.dependence import ModelFunction
from treefreeze._rules.rule import Plan, Rule, failure
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.order import squeezed
from treefreeze._specs.reach import Reach
from treefreeze._tree.leaves import (
    broadcasts,
    describe,
    dtype_of,
    is_array_like,
)
from treefreeze._types import NDArray, PyTree, Shape


def derived(spec: SpecLike, fun: Callable[[Any], Any]) -> Rule:
    """Make elements of one leaf a function of the others, as for a ratio, a sum or a symmetry.

    They are not in `params`, gradients flow through them, and their start is ignored. `trainable`
    need not name them, and `frozen` holds them. They are computed after the other rules, in the
    order listed, and where two overlap the later one holds.

    Args:
        spec: The elements to derive, all of one leaf.
        fun: A JAX function of the model. It gives an array of the shape that the spec's
            `index[...]` has in NumPy; or one that broadcasts to the leaf, of which the selected
            elements are used. Those may not depend on elements that it, or a later rule, derives.

    Returns:
        A rule, to pass as `via=`.

    Examples:
        >>> ratio = tfz.derived("strong", lambda model: 3 * model["weak"])
        >>> params, rest = tfz.split({"strong": 0.0, "weak": 2.0}, via=ratio)
        >>> params["strong"], float(tfz.combine(params, rest)["strong"])
        (None, 6.0)
    """
    if not callable(fun):
        raise TypeError('derived takes a spec and a function: derived("b", lambda m: 2 * m["a"]).')
    return DerivedRule((as_spec(spec),), fun)


class Derivation(NamedTuple):
    """How some elements of a leaf are computed from the model.

    Attributes:
        position: The leaf's position.
        pick: The elements.
        fun: The user's function.
        shape: The leaf's shape.
        dtype: Its own dtype.
        sharding: Where it belongs, if it is on a mesh.
        broadcasts: Whether the result of `fun` stands for the whole leaf.
        places: If not, each element's place in that result. `None` if it is just those, in order.
    """

    position: int
    pick: Pick
    fun: Any
    shape: Shape
    dtype: Any
    sharding: Any
    broadcasts: bool = True
    places: Any = None

    def values(self, result: Any) -> Array:
        """The elements, packed, from a result of `fun`."""
        # The gradients of many elements may add up here, so it is cast to a narrow float last.
        result = jnp.asarray(result)
        if self.broadcasts:
            result = take(self.pick, jnp.broadcast_to(result, self.shape))
        elif self.places is not None:
            result = result.ravel()[self.places]
        result = result.reshape(packed_shape(self.pick, self.shape))
        return result.astype(jax.dtypes.canonicalize_dtype(self.dtype))

    def put(self, leaf: Any, values: Array) -> NDArray:
        if isinstance(self.pick, Region):
            return self.pick.put(leaf, values)
        return with_sharding(values, self.sharding)

    def blanked(self, leaf: Any) -> NDArray:
        """The leaf without the start of these elements, which might be NaN and spoil a gradient."""
        dtype, filler = jax.dtypes.canonicalize_dtype(self.dtype), 0.5  # in most functions' domain
        if isinstance(self.pick, Region) and jnp.issubdtype(dtype, jnp.floating):
            # A function of the whole leaf is surely defined at one of the other elements.
            others = jax.lax.stop_gradient(jnp.asarray(leaf))
            most = jnp.where(self.pick.mask() | ~jnp.isfinite(others), -np.inf, others).max()
            filler = jnp.where(jnp.isfinite(most), most, filler)
        return self.put(leaf, jnp.full(packed_shape(self.pick, self.shape), filler, dtype))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DerivedRule(Rule):
    _kind: ClassVar[str] = "derived"
    _computes: ClassVar[bool] = True

    fun: Any

    def _plan(self, plan: Plan, index: int) -> None:
        outline, [reach] = plan.outline, plan.reaches[index]
        if len(reach.picks) > 1:
            raise ValueError(
                f"{self!r} reaches {quoted_list(outline.names[p] for p in reach.picks)}, but its "
                'function gives one array.\n  Write a rule for each leaf: path("...") & ...'
            )
        pending: Picks = {}
        for position, rules in plan.computing.items():
            for pick in (pick for i, pick in rules if i >= index):
                pending[position] = union(pending.get(position, False), pick)
        for position in reach.picks:
            for pick in (pick for i, pick in plan.computing.get(position, ()) if i == index):
                self._add(plan, index, position, pick, pending)

    def _add(self, plan: Plan, index: int, position: int, pick: Pick, pending: Picks) -> None:
        """Plan `pick` of one leaf, which may not depend on the `pending` elements."""
        outline, leaf = plan.outline, plan.outline.leaves[position]
        name, shape = quoted(outline.names[position]), outline.shapes[position]
        derivation = Derivation(
            position, as_argument(pick), self.fun, shape, dtype_of(leaf), mesh_sharding(leaf)
        )

        def values(model: PyTree) -> Array:
            nonlocal derivation
            result = self._result(model, name, derivation)
            derivation = self._reading(derivation, plan.reaches[index][0], result.shape, name)
            return derivation.values(result)

        probe = ModelFunction(values, outline, {*plan.sites, *plan.computing})
        if (read := probe.first_that_matters(pending)) is not None:
            leaf = "that leaf" if read == position else quoted(outline.names[read])
            raise ValueError(
                f"In {self!r}, the result for {name} depends on elements of {leaf} that this rule, "
                "or a later one, derives.\n  List first the rule whose results another reads. In a "
                "sum to one, slice the derived element out: 1 - w[:-1].sum()."
            )
        if not (self._is_resolved or probe.only_copies(position)):
            self._warn_of_limits(plan, index, position, pick)
        plan.derivations.append(derivation)

    def _result(self, model: PyTree, name: str, derivation: Derivation) -> Array:
        try:
            result = self.fun(model)
        except Exception as error:
            remedy = "It gets the whole model, and is traced, as by jax.jit."
            raise failure(f"For {name}, the function of {self!r} raised", error, remedy) from error
        is_real = not jnp.issubdtype(derivation.dtype, jnp.complexfloating)
        if not is_array_like(result) or (is_real and jnp.iscomplexobj(jnp.asarray(result))):
            raise ValueError(
                f"The function of {self!r} gave {describe(result)} for {name}. Return one array, "
                "which is real if the leaf is."
            )
        return jnp.asarray(result)

    def _reading(self, derivation: Derivation, reach: Reach, found: Shape, name: str) -> Derivation:
        """The derivation, once it knows what the elements of a result of this shape stand for."""
        shape, selected = derivation.shape, reach.picks[derivation.position]
        fits_leaf, packed = broadcasts(found, shape), packed_shape(selected, shape)
        order = reach.order(derivation.position) if found else None
        cut = selected.cut_axes if isinstance(selected, Block) else []
        indexed = tuple(n for axis, n in enumerate(packed) if n != 1 or axis not in cut)
        own = indexed if order is None else order.shape
        if fits_leaf and (found != own or (order is None and selected is True)):
            return derivation
        subject = f"The function of {self!r} gave an array of shape {found} for {name}"
        if found != own and (selected is True or squeezed(found) != squeezed(own)):
            block = "" if selected is True else f", or has the selected elements' shape, {own}"
            raise ValueError(
                f"{subject}.\n  Return one that broadcasts to the leaf's shape, {shape}{block}."
            )
        if order is None and cut and fingerprint(selected) == fingerprint(derivation.pick):
            return derivation._replace(broadcasts=False)
        numbers = flat_indices(selected, shape) if order is None else order.ravel()
        wanted, ascending = flat_indices(derivation.pick, shape), np.argsort(numbers, kind="stable")
        places = ascending[np.searchsorted(numbers[ascending], wanted, side="right") - 1]
        # Nobody broadcasts a column's values along a row to keep just one, so a block is clear.
        if fits_leaf and (found == shape or not cut):
            spread = np.broadcast_to(np.arange(math.prod(found)).reshape(found), shape)
            if np.any(places != spread[np.unravel_index(wanted, shape)]):
                raise ValueError(
                    f"{subject}, which could be the selected elements in their order, or stand for "
                    f"the whole leaf.\n  Return an array of the leaf's shape, {shape}, as "
                    "`leaf.at[...].set(values)` gives, and select by a mask or an ascending index."
                )
        with jax.ensure_compile_time_eval():
            return derivation._replace(broadcasts=False, places=jnp.asarray(places))

    def _warn_of_limits(self, plan: Plan, index: int, position: int, pick: Pick) -> None:
        for other, governed in plan.others_at(index, position):
            if other._limits_values and intersection(governed, pick) is not False:
                warn(
                    f"{other!r} does not hold for the elements of "
                    f"{quoted(plan.outline.names[position])} that {self!r} computes. Limit the "
                    "values that they come from, and take them out of its spec with `-`."
                )
