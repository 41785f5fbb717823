"""`nan_safe`: derivatives that ignore the values a function discards."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

import jax

from treefreeze._calls.tracing import trace_call
from treefreeze._calls.wrapper import Wrapper
from treefreeze._compat import ClosedJaxpr
from treefreeze._jaxpr.atoms import is_inexact, is_plain_array
from treefreeze._jaxpr.derivatives import jvp, with_jvp, with_tangent_of
from treefreeze._jaxpr.walk import evaluate, has_side_effects
from treefreeze._nan_safe.constants import undifferentiated
from treefreeze._nan_safe.engine import run_masked
from treefreeze._nan_safe.hazards import Hazard
from treefreeze._nan_safe.masks import ALL, Mask
from treefreeze._nan_safe.probe import Context, Probe, marked_name
from treefreeze._tree.leaves import is_traced
from treefreeze._types import Operand, Operands

_P = ParamSpec("_P")
_T = TypeVar("_T")


@overload
def nan_safe(
    fun: Callable[_P, _T], *, has_aux: bool = False, subgradient: bool = False
) -> Callable[_P, _T]: ...
@overload
def nan_safe(
    *, has_aux: bool = False, subgradient: bool = False
) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]: ...
def nan_safe(fun: Any = None, *, has_aux: bool = False, subgradient: bool = False) -> Any:
    """The same function, with its true derivatives in many places where JAX's are NaN.

    It ignores every value that does not reach the output: one that is sliced off, overwritten, in
    the unchosen branch of a `where`, on the losing side of `maximum` or `clip`, or multiplied by a
    zero that does not depend on what is differentiated. It also repairs `norm(x) ** 2` at zero,
    repeated eigenvalues whose vectors are unused, and `exp` that overflows under a reciprocal.

    Wherever `jax.grad` is finite the result is the same, and a singularity that does reach the
    output stays non-finite. At a point where a `where` switches, the derivative is that of the
    branch taken.

    Wrap the whole loss: what happens outside `fun` is not seen. As under `jax.jit`, `fun` cannot
    use Python's `if` on the value of an array.

    Args:
        fun: A function of any pytrees. Leave it out to get a decorator.
        has_aux: Whether `fun` returns `(output, aux)`. A value that reaches only `aux` counts as
            discarded. Pass `has_aux` to the derivative transform as well.
        subgradient: Whether a norm (the root of a sum of squares) has gradient 0 where it is zero,
            as in `norm` of zeros or `std` of equal values. It has no true gradient there.

    Returns:
        A function with the arguments and values of `fun`, to pass to `jax.grad`, `filter_grad`,
        `Trainer` or any other transform.

    Examples:
        >>> def roots(x):
        ...     return jnp.where(x > 0, jnp.sqrt(x), 0).sum()
        >>> print(jax.grad(roots)(jnp.array([-1.0, 4.0])))
        [ nan 0.25]
        >>> print(jax.grad(tfz.nan_safe(roots))(jnp.array([-1.0, 4.0])))
        [0.   0.25]
        >>> print(jax.grad(tfz.nan_safe(jnp.std, subgradient=True))(jnp.ones(2)))
        [0. 0.]
    """
    options = _Options(has_aux, subgradient)
    return functools.partial(NanSafe, options=options) if fun is None else NanSafe(fun, options)


class _Options(NamedTuple):
    has_aux: bool
    subgradient: bool


class NanSafe(Wrapper):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        has_aux, subgradient = self._options
        call = trace_call("nan_safe", self.__wrapped__, args, kwargs, has_aux=has_aux)
        return call.finish(run_repaired(call.program, call.inputs, call.main, subgradient))


def run_repaired(
    closed: ClosedJaxpr, args: Operands, outputs: int, subgradient: bool = False
) -> Operands:
    """Run a program, so that its first `outputs` results have repaired derivatives.

    The other results are auxiliary. They keep nothing alive, and have JAX's ordinary derivatives.
    """

    def context(independent: list[Mask]) -> Context:
        return Context(independent, [Hazard.NONE] * len(independent), ALL, subgradient)

    arrays = list(map(is_plain_array, closed.jaxpr.invars))
    if any(map(has_side_effects, closed.jaxpr.eqns)) or not all(arrays):
        # A custom derivative cannot hold every kind of effect, so these are masked at once.
        independent = [
            undifferentiated(x) if plain else None for x, plain in zip(args, arrays, strict=True)
        ]
        return _run_with_aux(
            closed, outputs, list(map(is_traced, args)), context(independent), args
        )

    def differentiate(args: Operands, tangents: list[Operand | None], _: None) -> Any:
        perturbed = [tangent is not None for tangent in tangents]
        independent = [
            None if flag else undifferentiated(x) for x, flag in zip(args, perturbed, strict=True)
        ]
        run = functools.partial(_run_with_aux, closed, outputs, perturbed, context(independent))
        if jax.debug_nans.value or jax.debug_infs.value:
            # A guard drops a NaN once it is made. These flags see only what leaves a `jit`.
            run = jax.jit(jax.checkpoint(run))
        return jvp(run, args, tangents)

    # A call that is never differentiated runs the program as it is.
    name = marked_name(outputs, subgradient)
    return with_jvp(functools.partial(evaluate, closed), differentiate, args, name=name)


def _run_with_aux(
    closed: ClosedJaxpr, outputs: int, perturbed: Sequence[bool], context: Context, args: Operands
) -> Operands:
    """`run_masked`, where the results after the first `outputs` keep ordinary derivatives."""
    if not any(map(is_inexact, closed.jaxpr.outvars[outputs:])):
        return run_masked(closed, args, perturbed, [ALL] * len(closed.jaxpr.outvars), context)
    plain = Probe(closed, args, perturbed, detach=False)
    atoms = plain.jaxpr.outvars
    aside = [
        i >= outputs and is_inexact(atom) and plain.knows(atom) for i, atom in enumerate(atoms)
    ]
    results = run_masked(
        closed, args, perturbed, [None if flag else ALL for flag in aside], context
    )
    return [
        with_tangent_of(result, plain[atom]) if flag else result
        for result, atom, flag in zip(results, atoms, aside, strict=True)
    ]
