"""`combined`: a function of a model, as a function of its split."""

import abc
import functools
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import jax

from treefreeze._calls.tracing import ShortTraceback
from treefreeze._calls.wrapper import Wrapper
from treefreeze._combined.staging import with_composites, with_quantized
from treefreeze._errors import quoted
from treefreeze._regions.picks import TracedPick
from treefreeze._regions.region import Points
from treefreeze._split.layout import Layout
from treefreeze._split.split import Rest, combine_split, layout_of
from treefreeze._tree.leaves import is_staging, is_traced
from treefreeze._types import PyTree

_P = ParamSpec("_P")
_T = TypeVar("_T")
_LOGGER = logging.getLogger("treefreeze")


def combined(
    fun: Callable[Concatenate[Any, _P], _T],
) -> Callable[Concatenate[PyTree, Rest, _P], _T]:
    """Turn a function of a model into a function of the `params` and `rest` from `split`.

    `combined(fun)(params, rest, *args)` equals `fun(combine(params, rest), *args)`, up to rounding.
    But under `jax.jit` it builds no full-size array, and no full-size gradient, for a leaf of which
    only some rows, columns or layers, or a thin adapter, train. That holds under `jax.grad`,
    `jvp`, `hessian` and `vmap`, with no change to `fun`. Outside `jit` nothing is saved, and `fun`
    may branch on values.

    A use of such a leaf that needs all of it, such as an FFT, gets the full array. That is slower
    but right, and the `"treefreeze"` logger names the leaf and your line at level `INFO`.

    Args:
        fun: A function whose first argument is the model. Its other arguments, and its result, may
            be anything.

    Returns:
        A function of `params`, `rest`, and then the other arguments of `fun`, or a `Precomputed`
        in their place.

    Examples:
        >>> def loss(model, tokens):
        ...     return model["table"][tokens].sum()
        >>> params, rest = tfz.split({"table": jnp.ones((10_000, 2))}, trainable=tfz.index[-2:])
        >>> gradient = jax.jit(jax.grad(tfz.combined(loss)))
        >>> gradient(params, rest, jnp.array([3, 9999, 9999]))["table"].values.tolist()
        [[0.0, 0.0], [2.0, 2.0]]
    """
    return Combined(fun)


class Combined(Wrapper):
    def __init__(self, fun: Any, options: None = None) -> None:
        super().__init__(fun, options)
        # `jax.jit` finds `static_argnames` by the signature, so it must have the added argument.
        own = inspect.signature(self.__call__)
        signature = getattr(self, "__signature__", own)
        parameters = list(signature.parameters.values())
        is_plain = parameters and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL
        if (
            signature is own
            or not is_plain
            or {p.name for p in parameters[1:]} & {"params", "rest"}
        ):
            self.__signature__ = own
        else:
            first = list(own.parameters.values())[:2]
            self.__signature__ = signature.replace(parameters=[*first, *_optional(parameters[1:])])
        noted = [p for p in self.__signature__.parameters.values() if p.annotation is not p.empty]
        self.__annotations__ = {p.name: p.annotation for p in noted}

    def __call__(self, params: PyTree, rest: Any, /, *args: Any, **kwargs: Any) -> Any:
        with ShortTraceback():
            return call_combined(self.__wrapped__, params, rest, args, kwargs)[0]


def _optional(parameters: list[inspect.Parameter]) -> list[inspect.Parameter]:
    """Parameters that one `StandIn` also fits, for the decorators that bind a call to them."""
    kind = inspect.Parameter
    if not parameters or parameters[0].kind > kind.VAR_POSITIONAL:
        parameters = [kind("_precomputed", kind.POSITIONAL_ONLY, default=...), *parameters]
    return parameters[:1] + [
        p.replace(default=...)
        if p.default is p.empty and p.kind not in (kind.VAR_POSITIONAL, kind.VAR_KEYWORD)
        else p
        for p in parameters[1:]
    ]


class StandIn(abc.ABC):
    """The last argument of a call, which makes that call itself. `Precomputed` is one."""

    @abc.abstractmethod
    def _call(self, fun: Any, params: PyTree, rest: Rest, leading: Sequence[Any]) -> Any:
        """What `call_combined` returns, where these other arguments come with it."""


def call_combined(
    fun: Callable[..., Any], params: PyTree, rest: Rest, args: Any, kwargs: Any
) -> tuple[Any, dict[str, str]]:
    """The result of `combined(fun)`, and the reason for each leaf that had to be built whole."""
    layout = layout_of(rest)
    with ShortTraceback():
        given = [*args, *kwargs.values()]
        if stand_in := next((x for x in given if isinstance(x, StandIn)), None):
            return stand_in._call(fun, params, rest, [x for x in given if x is not stand_in])
        # To rewrite `fun` takes its program, and outside `jit` it may branch on values.
        if not is_staging():
            return fun(combine_split(params, rest), *args, **kwargs), {}
        run = functools.partial(with_composites, layout.arrays_of(params))
        result, fallbacks = with_quantized(layout, run, fun, args, kwargs)
    return result, reported(layout, fallbacks)


def reported(layout: Layout, fallbacks: Mapping[str, str]) -> dict[str, str]:
    """Log why leaves are built whole, by a rewrite or by their selection, and return that."""
    picks = {layout.names[leaf.position]: leaf.pick for leaf in layout.trained}
    fallbacks = {
        name: reason
        for name in picks
        if (reason := fallbacks.get(name) or why_no_saving(picks[name]))
    }
    log_fallbacks(fallbacks)
    return fallbacks


def why_no_saving(pick: TracedPick) -> str | None:
    """Why no work can be saved for this selection, whatever the function."""
    if isinstance(pick, Points):
        return "the selected elements are scattered, rather than whole rows, columns or layers"
    is_known = not any(map(is_traced, jax.tree.leaves(pick)))
    return None if is_known else "its mask is traced, so fix it first with `select`"


def log_fallbacks(fallbacks: Mapping[str, str | None]) -> None:
    for name, reason in fallbacks.items():
        if reason:
            _LOGGER.info("The whole gradient of %s is computed: %s.", quoted(name), reason)
