"""Rules for functions with a derivative of their own, which is rewritten in its turn."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from treefreeze._combined.blocks import Part, join
from treefreeze._combined.composites import (
    AdaptedValue,
    Composite,
    Frozen,
    PatchedValue,
    flatten_values,
    leaves_of,
)
from treefreeze._combined.elementwise import ELEMENTWISE, shielded
from treefreeze._combined.rewriter import Rewriter, apply, base_of, rewrites
from treefreeze._jaxpr.derivatives import (
    chosen,
    inexact_results,
    spread,
    trace_jvp,
    trace_primal,
    trace_vjp,
    with_jvp,
)
from treefreeze._jaxpr.primitives import PLAIN_CALLS
from treefreeze._jaxpr.walk import (
    ClosedJaxpr,
    atom_shape,
    evaluate,
    function_name,
    is_inexact,
    sub_jaxprs,
    trace,
)
from treefreeze._nan_safe.nan_safe import run_repaired
from treefreeze._nan_safe.probe import is_repair, repaired_outputs, takes_subgradients


@rewrites((PatchedValue, AdaptedValue), "custom_jvp_call")
def _custom_jvp(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Any:
    if is_repair(eqn):
        return _repaired(rewriter, eqn, operands)
    if any(isinstance(x, AdaptedValue) for x in operands):
        return None
    arrays, unflatten = flatten_values(operands)
    moves, path = list(map(rewriter.moves, operands)), [*rewriter.path, eqn]
    unflatten_results = []

    def rewritten(arrays: list[Any]) -> list[Any]:
        inner, values = Rewriter(path), unflatten(arrays)
        inner.note_moving(chosen(values, moves))
        results, *unflatten_results[:] = flatten_values(inner.run(sub_jaxprs(eqn)[0], values))
        fallbacks.update(inner.fallbacks)
        return results

    fallbacks: dict[str, str] = {}
    closed = jax.make_jaxpr(rewritten)(arrays)
    # A rule may give a tangent to any element, so a result that looks frozen need not be.
    forms = [
        x.part if isinstance(x, PatchedValue) else None
        for x in unflatten_results[0](closed.out_avals)
    ]
    if fallbacks:
        rewriter.fallbacks.update(fallbacks | rewriter.fallbacks)
        return apply(eqn, list(map(rewriter.array, operands)))

    def differentiate(arrays: list[Any], tangents: list[Any], _: None) -> Any:
        inner, values = Rewriter(path), unflatten(arrays)
        slopes = list(map(_tangent, values, unflatten(tangents)))
        moving = [slope is not None for slope in slopes]
        inner.note_moving([*chosen(values, moves), *slopes])
        derivative, moved = trace_jvp(eqn, moving)
        results = inner.run(derivative, [*values, *chosen(slopes, moving)])
        primals, slopes = results[: len(forms)], spread(results[len(forms) :], moved)
        return _in_forms(inner, primals, forms), _in_forms(inner, slopes, forms)

    fun = functools.partial(evaluate, closed)
    supply = iter(with_jvp(fun, differentiate, arrays, name=function_name(eqn)))
    leaves = leaves_of(operands)
    return [
        PatchedValue(Frozen.of(next(supply)), part, (next(supply),), leaves)
        if part
        else next(supply)
        for part in forms
    ]


def _tangent(value: Any, tangent: Any) -> Any:
    """A value's tangent, from one in which some arrays are `None` for zero."""
    if not isinstance(value, PatchedValue):
        return tangent.read() if isinstance(tangent, Frozen) else tangent
    base, values = tangent.base.read(), tangent.values
    if base is None and values is None:
        return None
    frozen = value.base.then(jnp.zeros_like) if base is None else Frozen.of(value.part.filled(base))
    values = jnp.zeros_like(value.values) if values is None else values
    return value.changed(frozen, value.part, values)


def _in_forms(rewriter: Rewriter, values: Sequence[Any], forms: Sequence[Any]) -> list[Any]:
    """Each value as one array, or as a base and the values of a part. `None` stands for zeros."""
    arrays = []
    for x, part in zip(values, forms, strict=True):
        if x is None or part is None:
            arrays += [None, None] if part else [rewriter.array(x)]
        elif isinstance(x, PatchedValue) and x.part.overlap(part).size == x.part.size:
            arrays += [x.base.read(), x.take(part)]
        else:
            arrays += [rewriter.array(x), part.take(rewriter.array(x))]
    return arrays


def _repaired(rewriter: Rewriter, eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    """A call of `nan_safe`, as the repair of its rewritten program."""

    def run() -> list[Any]:
        inner = rewriter.inside(eqn)
        return list(map(inner.array, inner.run(sub_jaxprs(eqn)[0], operands)))

    return run_repaired(*trace(run), repaired_outputs(eqn), takes_subgradients(eqn))


@rewrites(PatchedValue, "custom_vjp_call")
def _custom_vjp(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Any:
    """An elementwise function is called once for the base, and once for the part."""
    patches = [x for x in operands if isinstance(x, PatchedValue)]
    shape, path = patches[0].shape, [*rewriter.path, eqn]
    if any(rewriter.moves(x) for x in operands if not isinstance(x, PatchedValue)):
        return None
    if any(atom_shape(atom) not in ((), shape) for atom in eqn.invars):
        return None
    if jax.sharding.get_abstract_mesh().manual_axes:  # Zeros would not vary as the operands do.
        return None
    moving = [is_inexact(atom) and bool(atom_shape(atom)) for atom in eqn.invars]
    part = join(patch.part for patch in patches)
    if part.is_whole or any(atom_shape(var) != shape for var in eqn.outvars):
        return None
    if any(isinstance(x, Composite) and not flag for x, flag in zip(operands, moving, strict=True)):
        return None
    try:
        moving = list(map(is_inexact, eqn.invars))
        primal, pullback = trace_primal(eqn, moving), trace_vjp(eqn, moving)
    except Exception:  # If JAX does differentiate the function, it raises the same error.
        return None
    if not all(map(_is_elementwise, (sub_jaxprs(eqn)[0], primal, pullback))):
        return None
    on_part = functools.partial(_on_part, path, part)

    @jax.custom_vjp
    def packed(args: list[Any]) -> list[Any]:
        return on_part(sub_jaxprs(eqn)[0], args)

    def backward(args: list[Any], cotangents: list[Any]) -> Any:
        found = on_part(pullback, [*args, *chosen(cotangents, inexact_results(eqn))])
        return (spread(found, moving),)

    packed.defvjp(lambda args: (on_part(primal, args), args), backward)
    args = [
        x.take(part) if isinstance(x, PatchedValue) else _packed(rewriter.array(x), part)
        for x in operands
    ]
    bases = [base_of(rewriter, x) for x in operands]
    bases = apply(eqn, [shielded(x, part) if jnp.ndim(x) else x for x in bases])
    return [
        PatchedValue(Frozen.of(base), part, (values,), leaves_of(patches))
        for base, values in zip(bases, packed(args), strict=True)
    ]


def _packed(array: Any, part: Part) -> Any:
    return part.take(array) if jnp.ndim(array) else array


def _on_part(path: Any, part: Part, closed: ClosedJaxpr, args: list[Any]) -> list[Any]:
    """Run an elementwise program, which is typed for whole arrays, on packed ones."""

    def padded(array: Any, aval: Any) -> Any:
        if not aval.shape:
            return array
        zeros = Frozen(lambda: Part(aval.shape).laid_out(jnp.zeros(aval.shape, aval.dtype), aval))
        return PatchedValue(zeros, part, (array,), frozenset())

    inner = Rewriter(path)
    results = inner.run(closed, list(map(padded, args, closed.in_avals)))
    return [
        x.take(part) if isinstance(x, PatchedValue) else _packed(inner.array(x), part)
        for x in results
    ]


def _is_elementwise(closed: ClosedJaxpr) -> bool:
    def fits(eqn: JaxprEqn) -> bool:
        if eqn.primitive.name in PLAIN_CALLS | {"custom_jvp_call", "custom_vjp_call"}:
            return _is_elementwise(sub_jaxprs(eqn)[0])
        return eqn.primitive.name in ELEMENTWISE or (
            eqn.primitive.name == "broadcast_in_dim" and not atom_shape(eqn.invars[0])
        )

    return all(map(fits, closed.jaxpr.eqns))
