"""Sharing compilations among equal functions, without keeping any of them alive."""

import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from treefreeze._jit.programs import Programs, refuse_static_array, refuse_unhashable
from treefreeze._jit.statics import leaf_kinds
from treefreeze._specs.spec import Spec
from treefreeze._trees.flatten import flatten
from treefreeze._trees.outline import Outline

_SHARED: dict[Any, Programs[Any]] = {}
# A function that a pytree holds in a static field, as a `Partial` does, cannot be seen to die.
_MAX_SHARED = 1024


def programs_of(
    fun: Callable[..., Any], options: Hashable, trace: Spec | None
) -> tuple[Programs[Any], tuple[Any, ...]]:
    """The programs of `fun` and of all that equal it but for their arrays; and those arrays."""
    leaves, treedef = flatten(fun)
    kinds = leaf_kinds(leaves)
    statics = kinds.statics(leaves)
    identities = list(map(_identity_parts, statics))
    values = (
        tuple(map(id, parts)) or value for parts, value in zip(identities, statics, strict=True)
    )
    key = options, treedef, kinds.key, tuple(values)
    try:
        programs = _SHARED.get(key)
    except TypeError:
        refuse_unhashable(kinds, leaves, Outline({"fun": fun}).names)
    except ValueError:
        refuse_static_array({"fun": fun})
    if programs is None:
        if len(_SHARED) >= _MAX_SHARED:
            _SHARED.pop(next(iter(_SHARED)), None)
        programs = _SHARED[key] = Programs(trace)
        for parts in identities:
            for part in parts:
                weakref.finalize(part, _SHARED.pop, key, None).atexit = False
    return programs, kinds.arrays(leaves)


def _identity_parts(value: Any) -> tuple[Any, ...]:
    """The objects whose identity is this value's. Once one dies, no equal value can turn up."""
    parts: Any
    if inspect.ismethod(value):
        parts = (value.__func__, value.__self__)
    else:
        parts = (value,) if type(value).__hash__ is object.__hash__ else ()
    return parts if all(part.__class__.__weakrefoffset__ for part in parts) else ()
