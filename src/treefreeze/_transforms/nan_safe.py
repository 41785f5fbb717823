"""`nan_safe`: derivatives that ignore the values a function discards."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

from treefreeze._jaxprs.repair.program import run_repaired
from treefreeze._transforms.tracing import trace_call
from treefreeze._transforms.wrapper import Wrapper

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
    output stays non-finite. At a point where a `where` switches, the slope is that of the branch
    taken.

    Wrap the whole loss: what happens outside `fun` is not seen. As under `jax.jit`, `fun` cannot
    use Python's `if` on the value of an array.

    Args:
        fun: A function of any pytrees. Leave it out to get a decorator.
        has_aux: Whether `fun` returns `(output, aux)`. A value that reaches only `aux` counts as
            discarded. Pass `has_aux` to the derivative transform as well.
        subgradient: Whether a length (the root of a sum of squares) has slope 0 where it is zero,
            as in `norm` of zeros or `std` of equal values. It has no true slope there.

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
