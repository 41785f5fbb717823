"""What every decorator shares: looking like the function it wraps, and being a pytree."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import jax.tree_util as jtu

from treefreeze._tree.flatten import is_container

_COPIED = ("__module__", "__name__", "__qualname__", "__doc__")


@jtu.register_pytree_node_class
class Method:
    """A bound method that is a pytree, so that the arrays in its `self` can be traced."""

    def __init__(self, function: Any, instance: Any) -> None:
        self.__func__: Any = function
        self.__self__: Any = instance
        vars(self).update({n: getattr(function, n) for n in _COPIED if hasattr(function, n)})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(functools.partial(self.__func__, self.__self__))

    @property
    def __globals__(self) -> dict[str, Any]:
        return _globals_of(self.__func__)

    def tree_flatten(self) -> tuple[Any, None]:
        return (self.__func__, self.__self__), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "Method":
        return cls(*children)


class Wrapper:
    """A transformed function.

    It is a pytree whose one child is the function, so `filter_jit` traces the arrays of a wrapped
    module, and finds that two wrappers of one function with equal options are the same program.

    Attributes:
        keeps_return_type: Whether the function's return annotation holds for the wrapper too.
        method_type: What it becomes when it is looked up on an object.
    """

    keeps_return_type: ClassVar[bool] = True
    method_type: ClassVar[type[Method]] = Method

    def __init__(self, fun: Any, options: Hashable = None) -> None:
        if not callable(fun):
            raise TypeError(
                f"Expected a function to wrap, not {type(fun).__name__}. Options go by keyword."
            )
        self._set(expose_self(fun), options)
        try:
            signature = inspect.signature(fun)
        except (TypeError, ValueError):  # some builtins have none
            return
        if not self.keeps_return_type:
            signature = signature.replace(return_annotation=signature.empty)
        notes = {name: each.annotation for name, each in signature.parameters.items()}
        notes["return"] = signature.return_annotation
        self.__signature__ = signature
        self.__annotations__: dict[str, Any] = {
            k: note for k, note in notes.items() if note is not signature.empty
        }

    def _set(self, fun: Any, options: Hashable) -> None:
        self.__wrapped__: Any = fun
        self._options: Any = options
        source = fun if hasattr(fun, "__name__") else type(fun)
        vars(self).update({name: getattr(source, name, None) for name in _COPIED})
        vars(self)["__qualname__"] = getattr(source, "__qualname__", source.__name__)

    @property
    def __globals__(self) -> dict[str, Any]:
        """Where `jaxtyped` and `typing` look up the names in annotations."""
        return _globals_of(self.__wrapped__)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jtu.register_pytree_with_keys(cls, cls._flatten_with_keys, cls._unflatten, cls._flatten)

    def _flatten(self) -> tuple[Any, Any]:
        return (self.__wrapped__,), self._options

    def _flatten_with_keys(self) -> tuple[Any, Any]:
        return ((jtu.GetAttrKey("__wrapped__"), self.__wrapped__),), self._options

    @classmethod
    def _unflatten(cls, options: Hashable, children: Any) -> Any:
        self = object.__new__(cls)
        self._set(children[0], options)
        return self

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self.method_type(self, instance)

    def __reduce__(self) -> Any:
        # A decorated function has taken its own name, so pickle can find only the wrapper by it.
        found = functools.reduce(
            lambda scope, name: getattr(scope, name, None),
            self.__dict__["__qualname__"].split("."),
            inspect.getmodule(self),
        )
        if found is self:
            return self.__dict__["__qualname__"]
        return type(self)._unflatten, self._flatten()[::-1]

    def __repr__(self) -> str:
        return f"<{type(self).__name__.strip('_')} of {self.__dict__['__qualname__']}>"


def _globals_of(fun: Callable[..., Any]) -> dict[str, Any]:
    inner = inspect.unwrap(fun)
    source = inner if hasattr(inner, "__globals__") else type(inner).__call__
    return getattr(source, "__globals__", {})


def expose_self(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Make a pytree's bound method a pytree, so that compiled code does not bake its arrays in."""
    if inspect.ismethod(fun) and is_container(fun.__self__):
        return Method(fun.__func__, fun.__self__)
    return fun
