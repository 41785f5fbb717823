"""Rules for functions with a derivative of their own, which is rewritten in its turn."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from treefreeze._combined import blocks
from treefreeze._combined.composites import (
    Composite,
    Factored,
    LazyArray,
    Patched,
    Value,
    flatten_values,
    leaves_of,
)
from treefreeze._combined.elementwise import without_tangent_in
from treefreeze._combined.quantized import QuantizedArray
from treefreeze._combined.rewriter import Rewriter, Rewritten, base_of, rewrites
from treefreeze._compat import ClosedJaxpr
from treefreeze._jaxpr.atoms import atom_shape, is_inexact
from treefreeze._jaxpr.derivatives import (
    chosen,
    inexact_results,
    trace_jvp,
    trace_primal,
    trace_vjp,
    with_gaps,
    with_jvp,
)
from treefreeze._jaxpr.primitives import CUSTOM_CALLS, IN_PLACE, PLAIN_CALLS
from treefreeze._jaxpr.walk import (
    any_nested,
    apply,
    evaluate,
    function_name,
    sub_jaxprs,
    trace_closure,
)
from treefreeze._nan_safe.nan_safe import run_repaired
from treefreeze._nan_safe.probe import is_repair, repaired_outputs, takes_subgradients
from treefreeze._regions.arrays import moving_tangents
from treefreeze._regions.region import Block
from treefreeze._types import Operand, Operands


@rewrites((Composite, QuantizedArray), "custom_jvp_call")
def _custom_jvp(rewriter: Rewriter, eqn: JaxprEqn, *operands: Value) -> Rewritten:
    if is_repair(eqn):
        return _repaired(rewriter, eqn, operands)
    if any(isinstance(x, Factored | QuantizedArray) for x in operands):
        return None
    arrays, unflatten = flatten_values(operands)
    flags, path = list(map(rewriter.is_perturbed, operands)), [*rewriter.path, eqn]
    after_custom_vjp = list(map(rewriter.is_after_custom_vjp, operands))
    unflatten_results = []

    def rewritten(arrays: Operands) -> Operands:
        inner, values = Rewriter(path), unflatten(arrays)
        inner.mark_perturbed(chosen(values, flags))
        results, *unflatten_results[:] = flatten_values(inner.run(sub_jaxprs(eqn)[0], values))
        fallbacks.update(inner.fallbacks)
        return results

    fallbacks: dict[str, str] = {}
    closed = jax.make_jaxpr(rewritten)(arrays)
    # A rule may give a tangent to any element, so a result that looks frozen need not be.
    forms = [
        x.part if isinstance(x, Patched) else None for x in unflatten_results[0](closed.out_avals)
    ]
    if fallbacks:
        rewriter.fallbacks.update(fallbacks | rewriter.fallbacks)
        return apply(eqn, list(map(rewriter.array, operands)))

    @moving_tangents()
    def differentiate(arrays: Operands, tangents: list[Operand | None], _: None) -> Any:
        inner, values = Rewriter(path), unflatten(arrays)
        in_tangents = list(map(_tangent, values, unflatten(tangents)))
        perturbed = [tangent is not None for tangent in in_tangents]
        inner.mark_perturbed([*chosen(values, flags), *in_tangents])
        inner.mark_after_custom_vjp(chosen(in_tangents, after_custom_vjp))
        derivative, has_tangent = trace_jvp(eqn, perturbed)
        results = inner.run(derivative, [*values, *chosen(in_tangents, perturbed)])
        primals, out_tangents = results[: len(forms)], with_gaps(results[len(forms) :], has_tangent)
        # A rule is linear. JAX must know its zeros as such, or it differentiates the frozen work.
        if all(x.base.read() is None for x in unflatten(tangents) if isinstance(x, Patched)):
            out_tangents = list(map(_without_base, out_tangents, forms))
        return _in_forms(inner, primals, forms), _in_forms(inner, out_tangents, forms)

    fun = functools.partial(evaluate, closed)
    supply = iter(with_jvp(fun, differentiate, arrays, name=function_name(eqn)))
    leaves = leaves_of(operands)
    return [
        Patched(LazyArray.of(next(supply)), part, (next(supply),), leaves) if part else next(supply)
        for part in forms
    ]


def _tangent(value: Value, tangent: Any) -> Value | None:
    """A value's tangent, from one in which some arrays are `None` for zero."""
    if not isinstance(value, Patched):
        return tangent.read() if isinstance(tangent, LazyArray) else tangent
    base, values = tangent.base.read(), tangent.values
    if base is None and values is None:
        return None
    frozen = (
        value.base.then(jnp.zeros_like)
        if base is None
        else LazyArray.of(blocks.zeroed(value.part, base))
    )
    values = jnp.zeros_like(value.values) if values is None else values
    return value.changed(frozen, value.part, values)


def _without_base(tangent: Value | None, form: Block | None) -> Value | None:
    """A tangent whose frozen elements are zero, with `None` for those where `form` allows it."""
    if (
        isinstance(tangent, Patched)
        and form
        and form.overlap(tangent.part).size == tangent.part.size
    ):
        return Patched(LazyArray.of(None), form, (tangent.take(form),), tangent.leaves)
    return None if isinstance(tangent, LazyArray) else tangent


def _in_forms(
    rewriter: Rewriter, values: Sequence[Value | None], forms: Sequence[Block | None]
) -> list[Operand | None]:
    """Flatten values: to a base and packed values where `forms` has a block, else to one array.

    `None` stands for zeros.
    """
    arrays = []
    for x, part in zip(values, forms, strict=True):
        if x is None or part is None:
            arrays += [None, None] if part else [rewriter.array(x)]
        elif isinstance(x, Patched) and x.part.overlap(part).size == x.part.size:
            arrays += [x.base.read(), x.take(part)]
        else:
            arrays += [rewriter.array(x), blocks.take(part, rewriter.array(x))]
    return arrays


def _repaired(rewriter: Rewriter, eqn: JaxprEqn, operands: Sequence[Value]) -> Operands:
    """Rewrite the body of a call of `nan_safe`, and then repair what comes out."""

    def run() -> Operands:
        inner = rewriter.inside(eqn)
        return list(map(inner.array, inner.run(sub_jaxprs(eqn)[0], operands)))

    return run_repaired(*trace_closure(run), repaired_outputs(eqn), takes_subgradients(eqn))


@rewrites(Patched, "custom_vjp_call")
def _custom_vjp(rewriter: Rewriter, eqn: JaxprEqn, *operands: Value) -> Rewritten:
    """Call an elementwise `custom_vjp` twice: once for the base, and once for the trained part."""
    patches = [x for x in operands if isinstance(x, Patched)]
    shape, path = patches[0].shape, [*rewriter.path, eqn]
    if any(rewriter.is_perturbed(x) for x in operands if not isinstance(x, Patched)):
        return None
    if any(atom_shape(atom) not in ((), shape) for atom in eqn.invars):
        return None
    if jax.sharding.get_abstract_mesh().manual_axes:  # Zeros would not vary as the operands do.
        return None
    perturbed = [is_inexact(atom) and bool(atom_shape(atom)) for atom in eqn.invars]
    part = Block.around(patch.part for patch in patches)
    if part.is_whole or any(atom_shape(var) != shape for var in eqn.outvars):
        return None
    if any(
        isinstance(x, Composite) and not flag for x, flag in zip(operands, perturbed, strict=True)
    ):
        return None
    try:
        perturbed = list(map(is_inexact, eqn.invars))
        primal, pullback = trace_primal(eqn, perturbed), trace_vjp(eqn, perturbed)
    except Exception:  # If JAX does differentiate the function, it raises the same error.
        return None
    if any_nested([eqn, *primal.eqns, *pullback.eqns], _mixes_elements):
        return None
    on_part = functools.partial(_on_part, path, part)

    @jax.custom_vjp
    def packed(args: list[Any]) -> list[Any]:
        return on_part(sub_jaxprs(eqn)[0], args)

    def backward(args: Operands, cotangents: Operands) -> Any:
        found = on_part(pullback, [*args, *chosen(cotangents, inexact_results(eqn))])
        return (with_gaps(found, perturbed),)

    packed.defvjp(lambda args: (on_part(primal, args), args), backward)
    args = [
        x.take(part) if isinstance(x, Patched) else _packed(rewriter.array(x), part)
        for x in operands
    ]
    bases = [base_of(rewriter, x) for x in operands]
    bases = apply(eqn, [without_tangent_in(x, part) if jnp.ndim(x) else x for x in bases])
    return [
        Patched(LazyArray.of(base), part, (values,), leaves_of(patches))
        for base, values in zip(bases, packed(args), strict=True)
    ]


def _packed(array: Any, part: Block) -> Any:
    return blocks.take(part, array) if jnp.ndim(array) else array


def _on_part(
    path: Sequence[JaxprEqn], part: Block, closed: ClosedJaxpr, args: Operands
) -> Operands:
    """Run an elementwise program, which is typed for whole arrays, on packed ones."""

    def padded(array: Operand, aval: Any) -> Value:
        if not aval.shape:
            return array
        zeros = LazyArray(
            lambda: blocks.sharded(Block.of(aval.shape), jnp.zeros(aval.shape, aval.dtype), aval)
        )
        return Patched(zeros, part, (array,), frozenset())

    inner = Rewriter(path)
    results = inner.run(closed, list(map(padded, args, closed.in_avals)))
    return [
        x.take(part) if isinstance(x, Patched) else _packed(inner.array(x), part) for x in results
    ]


def _mixes_elements(eqn: JaxprEqn) -> bool:
    """Whether the operation moves or combines elements. Its nested equations are not looked at."""
    if eqn.primitive.name == "broadcast_in_dim":
        return bool(atom_shape(eqn.invars[0]))
    return eqn.primitive.name not in IN_PLACE | PLAIN_CALLS | CUSTOM_CALLS
