"""`nan_safe`: derivatives that ignore the values a function discards."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from treefreeze._jaxprs.repair.program import run_repaired
from treefreeze._transforms.tracing import trace_call
from treefreeze._transforms.wrapper import Wrapper

_P = ParamSpec("_P")
_T = TypeVar("_T")


@overload
def nan_safe(fun: Callable[_P, _T], *, has_aux: bool = False) -> Callable[_P, _T]: ...
@overload
def nan_safe(*, has_aux: bool = False) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]: ...
def nan_safe(fun: Any = None, *, has_aux: bool = False) -> Any:
    """The same function, with derivatives that ignore every value that does not reach its output.

    A value is ignored if it is sliced off, overwritten, in the unchosen branch of a `where`, or on
    the losing side of `maximum` or `clip`. Multiplying it by zero is not enough. Wherever
    `jax.grad` is finite the result is the same, and a singularity that does reach the output stays
    non-finite. At a point where a `where` switches, the slope is that of the branch taken.

    Wrap the whole loss: what is discarded outside `fun` is not seen. As under `jax.jit`, `fun`
    cannot use Python's `if` on the value of an array.

    Args:
        fun: A function of any pytrees. Leave it out to get a decorator.
        has_aux: Whether `fun` returns `(output, aux)`. A value that reaches only `aux` counts as
            discarded. Pass `has_aux` to the derivative transform as well.

    Examples:
        >>> def roots(x):
        ...     return jnp.where(x > 0, jnp.sqrt(x), 0).sum()
        >>> print(jax.grad(roots)(jnp.array([-1.0, 4.0])))
        [ nan 0.25]
        >>> print(jax.grad(tfz.nan_safe(roots))(jnp.array([-1.0, 4.0])))
        [0.   0.25]
    """
    return functools.partial(NanSafe, options=has_aux) if fun is None else NanSafe(fun, has_aux)


class NanSafe(Wrapper):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = trace_call("nan_safe", self.__wrapped__, args, kwargs, has_aux=self._options)
        return call.finish(run_repaired(call.program, call.inputs, call.main))
