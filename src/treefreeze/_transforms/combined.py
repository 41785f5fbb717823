"""`combined`: a function of a model, as a function of its split."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from treefreeze._split.rest import Rest, composite_leaves, layout_of
from treefreeze._split.values import dense_leaves
from treefreeze._trees.flatten import PyTree

_P = ParamSpec("_P")
_T = TypeVar("_T")


def combined(
    fun: Callable[Concatenate[Any, _P], _T],
) -> Callable[Concatenate[PyTree, Rest, _P], _T]:
    """Turn a function of a model into a function of the `params` and `rest` from `split`."""

    def of_split(params: PyTree, rest: Rest, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return call_combined(fun, params, rest, args, kwargs)[0]

    return of_split


def call_combined(
    fun: Callable[..., Any], params: PyTree, rest: Rest, args: Any, kwargs: Any
) -> tuple[Any, dict[str, str]]:
    """The result, and by name, why each partly trained leaf that was built whole had to be."""
    model = layout_of(rest).unflatten(dense_leaves(composite_leaves(params, rest)))
    return fun(model, *args, **kwargs), {}
