"""A call's arguments as a tree that is keyed by parameter name, for specs and for messages."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

from treefreeze._specs.resolve import resolve
from treefreeze._specs.spec import Spec
from treefreeze._tree.flatten import flatten
from treefreeze._tree.leaves import is_number
from treefreeze._tree.outline import Outline

Call = tuple[tuple[Any, ...], dict[str, Any]]


def by_name(fun: Callable[..., Any], call: Call, defaults: bool = False) -> dict[str, Any]:
    """A call's arguments by the names of the function's parameters."""
    args, kwargs = call
    try:
        signature = inspect.signature(fun)
        bound = signature.bind(*args, **kwargs)
    except (TypeError, ValueError):  # no signature; or a wrong call, which `fun` itself reports
        return {"args": args, **kwargs}
    if defaults:
        bound.apply_defaults()
    named = dict(bound.arguments)
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            named.update(named.pop(name, {}))
    return named


def leaf_names(fun: Callable[..., Any], call: Call) -> list[str]:
    """The name of each leaf of a call, such as `config.lr`."""
    named = by_name(fun, call)
    names, order = Outline(named).names, _positions(fun, call, named)
    return [name for _, name in sorted(zip(order, names, strict=True))]


def traced_numbers(fun: Callable[..., Any], call: Call, spec: Spec) -> tuple[int, ...]:
    """The positions, among a call's leaves, of the Python numbers that `spec` selects."""
    # To name an argument that this call omits, or gives as None, is no typo.
    named = by_name(fun, call, defaults=True)
    named = {name: "None" if value is None else value for name, value in named.items()}
    outline = Outline(named)
    facts = zip(_positions(fun, call, named), outline.leaves, resolve(outline, spec), strict=True)
    return tuple(p for p, leaf, pick in facts if p >= 0 and pick is True and is_number(leaf))


def _positions(fun: Callable[..., Any], call: Call, named: dict[str, Any]) -> list[int]:
    """For each leaf of `named`, its position among the call's leaves; -1 if it is not there."""
    # Lists stand in for the arguments: a container need not accept numbers for its leaves.
    counter = itertools.count()

    def numbered(argument: Any) -> list[int]:
        return [next(counter) for _ in flatten(argument)[0]]

    args = tuple(map(numbered, call[0]))
    passed = by_name(fun, (args, {name: numbered(call[1][name]) for name in sorted(call[1])}))
    return [
        position
        for name, value in sorted(named.items())
        for position in flatten(passed.get(name))[0] or [-1] * len(flatten(value)[0])
    ]


def first_by_position(fun: Callable[..., Any], call: Call) -> Call:
    """The same call, with the first argument passed by position even if it came by keyword."""
    args, kwargs = call
    if args or not kwargs:
        return call
    bound = inspect.signature(fun).bind(**kwargs)
    return bound.args, bound.kwargs
