"""Go through a program, and give each operation on a composite value to its rule."""

import collections
import copy
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var
from jax.sharding import NamedSharding

from treefreeze._combined import blocks
from treefreeze._combined.composites import Composite, LazyArray, Value, Values, arrays_in, root_of
from treefreeze._compat import ClosedJaxpr, primitive_name
from treefreeze._jaxpr.atoms import atom_shape, is_inexact, is_plain_array
from treefreeze._jaxpr.primitives import CUSTOM_VJPS, PLAIN_CALLS
from treefreeze._jaxpr.source import blame
from treefreeze._jaxpr.walk import (
    any_nested,
    apply,
    bind,
    evaluate,
    has_side_effects,
    source_of,
    sub_jaxprs,
)
from treefreeze._regions.region import Block
from treefreeze._tree.leaves import is_inexact_array, size_of
from treefreeze._types import Operand

# What a rule returns: a value for each result, as the primitive would, or `None` to decline.
Rewritten: TypeAlias = Value | Sequence[Value] | None
# By a primitive's name and a kind of operand. A rule takes the rewriter, an equation and operands.
_RULES: dict[tuple[str, type], Callable[..., Rewritten]] = {}


def rewrites(kind: type | tuple[type, ...], *primitives: str) -> Callable[[Any], Any]:
    """Register a rule for these primitives, where an operand or the rewriter is of this kind."""

    def register(function: Any) -> Any:
        for each in kind if isinstance(kind, tuple) else (kind,):
            _RULES.update({(name, each): function for name in primitives})
        return function

    return register


class Rewriter:
    """Runs jaxprs on values that are arrays, `LazyArray` or `Composite`.

    Attributes:
        fallbacks: For each leaf whose full array had to be built, why.
        path: The equations that enclose the jaxpr, outermost first.
        adapters: The adapters that have been traced, by their rule and types.
        transposes: For a variable that is transposed next, that equation.
    """

    def __init__(self, path: Sequence[JaxprEqn] = ()) -> None:
        self.fallbacks: dict[str, str] = {}
        self.path = path
        self.adapters: dict[Hashable, Any] = {}
        self.transposes: dict[Var, JaxprEqn] = {}
        # All are by `id`, and hold the value so that its `id` is not used again.
        self._perturbed = collections.ChainMap[int, Any]()
        self._after_custom_vjp = collections.ChainMap[int, Any]()
        self._built = collections.ChainMap[int, Any]()

    def inside(self, eqn: JaxprEqn) -> "Rewriter":
        """A rewriter for a body of `eqn`, whose records of that trace's arrays end with it."""
        inner = copy.copy(self)
        inner.path = [*self.path, eqn]
        if eqn.primitive.name not in PLAIN_CALLS:
            inner._perturbed, inner._built = self._perturbed.new_child(), self._built.new_child()
            inner._after_custom_vjp = self._after_custom_vjp.new_child()
        return inner

    def run(self, closed: ClosedJaxpr, args: Sequence[Any]) -> Values:
        for before, eqn in itertools.pairwise(closed.eqns):
            if eqn.primitive.name == "transpose" and list(before.outvars) == list(eqn.invars):
                self.transposes[before.outvars[0]] = eqn
        return evaluate(closed, args, self._step)

    def call(self, eqn: JaxprEqn, fun: Callable[..., Any], *values: Value) -> Value:
        """Rewrite `fun(*values)`, a function of arrays that does some of the work of `eqn`."""
        avals = jax.make_jaxpr(lambda: [base_of(self, x) for x in values])().out_avals
        inner = copy.copy(self)
        inner.path = [*self.path, eqn]
        return inner.run(jax.make_jaxpr(fun)(*avals), values)[0]

    def is_perturbed(self, value: Value) -> bool:
        """Whether a gradient would reach a trained value through this one."""
        return bool(value.leaves) if isinstance(value, Composite) else id(value) in self._perturbed

    def mark_perturbed(self, values: Iterable[object]) -> None:
        self._perturbed.update({id(x): x for x in values if is_inexact_array(x)})

    def is_after_custom_vjp(self, value: Value) -> bool:
        """Whether a gradient would pass through a `custom_vjp` on its way back from this value."""
        return id(value) in self._after_custom_vjp

    def mark_after_custom_vjp(self, values: Iterable[object]) -> None:
        self._after_custom_vjp.update({id(x): x for x in values})

    def array(self, value: Any) -> Operand:
        """A value as a plain array. A composite one is built once."""
        if not isinstance(value, Composite):
            return value.read() if isinstance(value, LazyArray) else value
        if id(value) not in self._built:
            self._built[id(value)] = value, value.dense()
            if value.leaves:
                self.mark_perturbed([self._built[id(value)][1]])
        return self._built[id(value)][1]

    def whole(
        self, eqn: JaxprEqn, value: Value, why: str = "cannot work on a part alone"
    ) -> Operand:
        """A value as a plain array. If it stood for leaves, record a fallback that blames `eqn`."""
        if isinstance(value, Composite | LazyArray):
            self.report(eqn, value.leaves, why)
        return self.array(value)

    def report(self, eqn: JaxprEqn, leaves: Iterable[str], why: str) -> None:
        for name in sorted(leaves):
            self.fallbacks.setdefault(name, blame([*self.path, eqn], why))

    def fall_back(self, eqn: JaxprEqn, operands: Sequence[Value], why: str) -> Operand:
        """For a rule to return: the operation as it is, on whole arrays."""
        return apply(eqn, [self.whole(eqn, operand, why) for operand in operands])

    def _step(self, eqn: JaxprEqn, operands: Values) -> list[Any]:
        name = primitive_name(eqn)
        kinds = [type(x) for x in operands if isinstance(x, Composite)]
        lazy = (type(x) for x in operands if isinstance(x, LazyArray))
        kinds = kinds or sorted(lazy, key=lambda kind: kind is LazyArray)
        if own := self._attempt(eqn, operands, _RULES.get((name, type(self)))):
            results = own
        elif not kinds:
            results = bind(eqn, operands)
        elif name in PLAIN_CALLS:
            with source_of(eqn), eqn.ctx.manager:
                return self.inside(eqn).run(sub_jaxprs(eqn)[0], operands)
        else:
            rules = (_RULES.get((name, kind)) for kind in kinds[0].__mro__)
            results = self._by_rule(eqn, operands, next(filter(None, rules), None))
        if name == "stop_gradient" or not any(map(self.is_perturbed, operands)):
            return results
        if any(map(self.is_after_custom_vjp, operands)) or any_nested([eqn], _is_custom_vjp):
            results = self._keeping_alive(eqn, operands, results)
            given = set(map(id, operands))  # `nnx.remat` returns its weights as they came.
            self.mark_after_custom_vjp(x for x in results if id(x) not in given)
        self.mark_perturbed(results)
        return results

    def _keeping_alive(self, eqn: JaxprEqn, operands: Values, results: list[Any]) -> list[Any]:
        """Make the frozen pieces that were cut from a `custom_vjp`'s result depend on the rest.

        Its backward function may make something of a zero cotangent, as one that adds a penalty
        does. But JAX does not call it if nothing that is differentiated reads its result.
        """
        composites = [x for x in operands if isinstance(x, Composite) and x.leaves]
        sources = [a for x in composites if self.is_after_custom_vjp(x) for a in arrays_in(x)]
        if not sources or sub_jaxprs(eqn):
            return results
        return [
            _depending_on(self.array(x), sources)
            if is_inexact(var) and (isinstance(x, LazyArray) or 0 in atom_shape(var))
            else x
            for x, var in zip(results, eqn.outvars, strict=True)
        ]

    def _by_rule(self, eqn: JaxprEqn, operands: Values, rule: Any) -> list[Any]:
        is_empty = eqn.outvars and all(0 in atom_shape(var) for var in eqn.outvars)
        if is_empty and not has_side_effects(eqn) and not sub_jaxprs(eqn):
            return bind(eqn, [base_of(self, x) for x in operands])
        if (results := self._attempt(eqn, operands, rule)) is not None:
            return results
        why = "cannot work on this part alone" if rule else "always takes a whole array"
        return bind(eqn, [self.whole(eqn, operand, why) for operand in operands])

    def _attempt(self, eqn: JaxprEqn, operands: Values, rule: Any) -> list[Any] | None:
        if not rule or not all(map(_is_ordinary, [*eqn.invars, *eqn.outvars])):
            return None
        with source_of(eqn), eqn.ctx.manager:
            results = rule(self, eqn, *operands)
        if results is None:
            return None
        return list(results) if eqn.primitive.multiple_results else [results]


def _depending_on(result: Operand, sources: Sequence[Operand]) -> Operand:
    """The same array, from which `sources` get cotangents of zero where they would get none."""
    for source in sources:
        # XLA folds this away.
        result = result - jnp.where(False, source, 0).real.sum().astype(result.dtype)
    return result


def apply_packed(
    eqn: JaxprEqn, operands: Sequence[Operand], gives: Block, **changes: Any
) -> Operand:
    """Apply an equation to packed operands, from which it makes the block `gives` of its result."""
    shardings = {
        name: blocks.sharding(gives, value)
        for name, value in eqn.params.items()
        if isinstance(value, NamedSharding)
    }
    return apply(eqn, operands, **(shardings | changes))


def _is_custom_vjp(eqn: JaxprEqn) -> bool:
    return primitive_name(eqn) in CUSTOM_VJPS


def _is_ordinary(atom: Any) -> bool:
    """False for offloaded arrays, symbolic shapes, and sums that are yet to be reduced."""
    if not is_plain_array(atom):
        return True
    if any(map(jax.export.is_symbolic_dim, atom.aval.shape)):
        return False
    spec = atom.aval.sharding.spec
    return atom.aval.memory_space == jax.memory.Space.Device and not (
        spec.unreduced or spec.reduced
    )


def apply_lazily(eqn: JaxprEqn, x: LazyArray) -> LazyArray:
    """The result of a one-operand equation, to be computed only where it is used."""
    name, result = eqn.primitive.name, x.then(lambda array: apply(eqn, [array]))
    if name == "transpose":
        order = eqn.params["permutation"]
        if x.transposes and np.array_equal(np.argsort(order), x.transposes[1]):
            return x.transposes[0]
        return dataclasses.replace(result, transposes=(x, order))
    if name == "convert_element_type" and x.source:
        old, new = x.source[0].dtype, eqn.params["new_dtype"]
        is_exact = old == new or 0 < float_bits(old) < float_bits(new)
    else:
        is_exact = name == "reshape" and eqn.params["dimensions"] is None
    return dataclasses.replace(result, source=x.source) if is_exact else result


def float_bits(dtype: Any) -> int:
    """The width of a real float, and 0 for any other dtype."""
    return jnp.finfo(dtype).bits if jnp.issubdtype(dtype, jnp.floating) else 0


def apply_to_whole(rewriter: Rewriter, eqn: JaxprEqn, operands: Sequence[Value]) -> Operand:
    """Apply an operation to whole arrays, because all of its result depends on trained values."""
    sizes = [size_of(atom_shape(atom)) for atom in eqn.invars]
    pairs = [(x, size) for x, size in zip(operands, sizes, strict=True) if rewriter.is_perturbed(x)]
    perturbed = sum(
        sum(array.size for array in arrays_in(x)) if isinstance(x, Composite) else size
        for x, size in pairs
    )
    # A bias is no larger than the activations that it meets, and they have a gradient anyway.
    if all(size <= perturbed for _, size in pairs):
        return apply(eqn, list(map(rewriter.array, operands)))
    return rewriter.fall_back(eqn, operands, "reads all of it")


def base_of(rewriter: Rewriter, value: Value) -> Operand:
    return rewriter.array(root_of(value))
