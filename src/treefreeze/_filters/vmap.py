"""`filter_vmap`: Equinox's, in which a spec may also stand for an axis."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, overload

import equinox as eqx
import jax

from treefreeze._calls.tracing import watch_for_mutation
from treefreeze._calls.wrapper import Wrapper
from treefreeze._errors import SelectionError, quoted
from treefreeze._specs.resolve import resolve
from treefreeze._specs.spec import Spec
from treefreeze._tree.flatten import take_out
from treefreeze._tree.leaves import is_array
from treefreeze._tree.outline import Outline
from treefreeze._types import PyTree

_ARRAYS = eqx.if_array(0)


@overload
def filter_vmap(
    fun: Callable[..., Any],
    *,
    in_axes: PyTree = _ARRAYS,
    out_axes: PyTree = _ARRAYS,
    axis_name: Hashable = None,
    axis_size: int | None = None,
    **vmapkwargs: Any,
) -> Callable[..., Any]: ...
@overload
def filter_vmap(
    *,
    in_axes: PyTree = _ARRAYS,
    out_axes: PyTree = _ARRAYS,
    axis_name: Hashable = None,
    axis_size: int | None = None,
    **vmapkwargs: Any,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...
def filter_vmap(
    fun: Any = None,
    *,
    in_axes: PyTree = _ARRAYS,
    out_axes: PyTree = _ARRAYS,
    axis_name: Hashable = None,
    axis_size: int | None = None,
    **vmapkwargs: Any,
) -> Any:
    """Vectorise a function of any pytrees. By default, over the first axis of every array.

    Args:
        fun: A function of positional arguments. Leave it out to get a decorator.
        in_axes: A prefix of the tuple of arguments, or a dict by their names. Each entry is an
            axis, `None`, or a function from a leaf to one of those, as in Equinox. Or it is a
            `Spec` or a path, which means axis 0 for the arrays that it selects and none for the
            others. A single spec is tried on each argument.
        out_axes: The same for the result.
        axis_name: A name for the axis, as in `jax.vmap`.
        axis_size: Its length, if no argument is mapped.
        **vmapkwargs: Passed to `jax.vmap`.

    Returns:
        The vectorised function.

    Examples:
        >>> model = {"act": jnp.tanh, "heads": jnp.ones((3, 2)), "trunk": jnp.eye(2)}
        >>> def predict(model, x):
        ...     return model["heads"] @ model["act"](model["trunk"] @ x)
        >>> tfz.filter_vmap(predict, in_axes=("heads", None))(model, jnp.zeros(2)).shape
        (3,)
    """
    options = {"axis_name": axis_name, "axis_size": axis_size, **vmapkwargs}
    if fun is None:
        return functools.partial(filter_vmap, in_axes=in_axes, out_axes=out_axes, **options)
    # A skeleton can be hashed, though the axes may be in lists and dicts.
    return Vmapped(fun, take_out((in_axes, out_axes, options), lambda _: False)[1])


class Vmapped(Wrapper):
    keeps_return_type: ClassVar[bool] = False

    def __init__(self, fun: Any, options: Hashable = None) -> None:
        super().__init__(fun, options)
        # The shapes in the function's annotations lack the mapped axis.
        if signature := getattr(self, "__signature__", None):
            bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
            self.__signature__, self.__annotations__ = signature.replace(parameters=bare), {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fun, (in_axes, out_axes, options) = self.__wrapped__, self._options(())
        if _is_spec(in_axes):
            in_axes = _on_each_argument(in_axes, args)
        elif isinstance(in_axes, dict):
            named = dict(zip(inspect.signature(fun).parameters, args, strict=False))
            in_axes = {k: _resolved(x, named[k]) if k in named else x for k, x in in_axes.items()}
        else:
            in_axes = _resolved(in_axes, args)

        def run(*args: Any) -> Any:
            check_mutation = watch_for_mutation(args, "filter_vmap")
            result = fun(*args)
            check_mutation(result)
            axes.extend(_leaf_axes(_resolved(out_axes, result), result))
            return result

        if isinstance(in_axes, dict):
            vars(run)["__signature__"] = inspect.signature(fun)
        # The result's axes are known only once it is. Equinox then asks for each leaf's in turn.
        axes: list[Any] = []
        mapped = eqx.filter_vmap(run, in_axes=in_axes, out_axes=lambda _: axes.pop(0), **options)
        return mapped(*args, **kwargs)


class _PartOfLeaf(SelectionError):
    """A spec that does fit its tree, but cannot stand for an axis."""


def _is_spec(axis: Any) -> bool:
    items = axis if type(axis) is list and axis else [axis]
    return isinstance(axis, Spec) or all(isinstance(item, str | re.Pattern) for item in items)


def _resolved(axes: PyTree, tree: PyTree) -> PyTree:
    """`axes`, with a tree of axes in the place of each spec."""

    def of_subtree(axis: Any, subtree: PyTree) -> PyTree:
        if not _is_spec(axis):
            return axis
        outline = Outline(subtree)
        picks = resolve(outline, axis)
        for name, pick in zip(outline.names, picks, strict=True):
            if not isinstance(pick, bool):
                raise _PartOfLeaf(
                    f"{axis!r} selects only some elements of {quoted(name)}, but a leaf is mapped "
                    "whole or not at all. Keep the shared elements in a leaf of their own."
                )
        pairs = zip(picks, outline.leaves, strict=True)
        return outline.treedef.unflatten(0 if pick and is_array(x) else None for pick, x in pairs)

    return jax.tree.map(of_subtree, axes, tree, is_leaf=lambda x: x is None or _is_spec(x))


def _on_each_argument(spec: Any, args: tuple[Any, ...]) -> PyTree:
    """The axes for one spec, which need not fit every argument. Or it names them by number."""
    found, failures = [], []
    for arg in args:
        try:
            found.append(_resolved(spec, arg))
        except _PartOfLeaf:
            raise
        except SelectionError as error:
            found.append(None)
            failures.append(error)
    if failures and len(failures) == len(args):
        with contextlib.suppress(SelectionError):
            return _resolved(spec, args)
        raise failures[0]
    return tuple(found)


def _leaf_axes(axes: PyTree, tree: PyTree) -> list[Any]:
    leaves, treedef = jax.tree.flatten(axes, lambda axis: axis is None)
    pairs = zip(leaves, treedef.flatten_up_to(tree), strict=True)
    return [
        axis(x) if callable(axis) else axis for axis, own in pairs for x in jax.tree.leaves(own)
    ]
