"""`filter_jit`: `jax.jit` for any arguments and results."""

import dataclasses
import functools
from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Concatenate,
    Generic,
    Literal,
    NamedTuple,
    ParamSpec,
    Self,
    TypeVar,
    overload,
)

import jax

from treefreeze._jit.programs import Programs
from treefreeze._jit.sharing import programs_of
from treefreeze._jit.staging import DONATIONS, Donation, Program
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.spec import Spec
from treefreeze._transforms.arguments import Call, first_by_position
from treefreeze._transforms.wrapper import Method, Wrapper
from treefreeze._trees.flatten import is_container
from treefreeze._trees.skeleton import Skeleton

_P = ParamSpec("_P")
_Others = ParamSpec("_Others")
_T = TypeVar("_T")
_Donate = Literal["none", "all", "all-except-first", "warn", "warn-except-first"]

# These options of `jax.jit` refer to arguments and results, which it never sees as they are.
_REFUSED = {
    "static_argnums": "Every leaf that is not an array is static already.",
    "static_argnames": "Every leaf that is not an array is static already.",
    "donate_argnums": "Use `donate`.",
    "donate_argnames": "Use `donate`.",
    "in_shardings": "Place the arguments with jax.device_put.",
    "out_shardings": "Call equinox.filter_shard on the result, inside the function.",
}


class _JitOptions(NamedTuple):
    donation: Donation
    trace: Spec | None
    jit_kwargs: tuple[tuple[str, Any], ...]
    compiler_options: tuple[tuple[str, Any], ...]


@jax.tree_util.register_pytree_node_class
class _JittedMethod(Method):
    def lower(self, /, *args: Any, **kwargs: Any) -> "Lowered":
        """Lower the method for these arguments. What is compiled stays bound to the same object."""
        lowered = self.__func__.lower(self.__self__, *args, **kwargs)
        return dataclasses.replace(lowered, _bound=(self.__self__,))


class Jitted(Wrapper, Generic[_P, _T]):
    """A function under `filter_jit`."""

    method_type: ClassVar[type[Method]] = _JittedMethod

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Run the function and return its result, compiling it first if need be."""
        program, arrays, inputs = self._find((args, kwargs))
        computed, result_def = program.run(program.jitted, self.__wrapped__, arrays)
        return result_def.unflatten(inputs, computed)

    def lower(self, /, *args: _P.args, **kwargs: _P.kwargs) -> "Lowered":
        """Trace the function for these arguments, whose arrays may be `jax.ShapeDtypeStruct`s.

        Returns:
            An object whose `as_text()` gives the program, and whose `compile()` gives a function.
        """
        program, arrays, _ = self._find((args, kwargs), abstract=True)
        return Lowered(program.run(program.jitted.lower, self.__wrapped__, arrays), self, program)

    def _find(
        self, call: Call, abstract: bool = False
    ) -> tuple[Program, tuple[Any, ...], list[Any]]:
        fun, options = self.__wrapped__, self._options
        if options.donation.first != options.donation.others:
            call = first_by_position(fun, call)
        programs, own = self._fixed or programs_of(fun, options, options.trace)
        program, arrays, leaves = programs.find(fun, call, self._build, abstract)
        return (program, arrays + own, [*leaves, *own]) if own else (program, arrays, leaves)

    @functools.cached_property
    def _fixed(self) -> tuple[Programs[Program], tuple[Any, ...]] | None:
        """The programs of a plain function. A module is looked up on each call: it may mutate."""
        inner = self.__wrapped__
        while isinstance(inner, Wrapper):
            inner = inner.__wrapped__
        if is_container(inner):
            return None
        return programs_of(self.__wrapped__, self._options, self._options.trace)

    def _build(self, skeleton: Skeleton) -> Program:
        options = self._options
        _, own = programs_of(self.__wrapped__, options, options.trace)
        kwargs = {**dict(options.jit_kwargs), "compiler_options": dict(options.compiler_options)}
        return Program(skeleton, len(own), vars(self)["__name__"], options.donation, kwargs)

    if TYPE_CHECKING:

        @overload
        def __get__(self, instance: None, owner: type | None = None) -> Self: ...
        @overload
        def __get__(
            self: "Jitted[Concatenate[Any, _Others], _T]",
            instance: object,
            owner: type | None = None,
        ) -> "Jitted[_Others, _T]": ...
        def __get__(self, instance: Any, owner: type | None = None) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Compiled:
    """A compiled function, for arguments like those that it was lowered for."""

    compiled: jax.stages.Compiled
    _function: Jitted[..., Any]
    _program: Program
    _bound: tuple[Any, ...] = ()  # a method's `self`

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the compiled code."""
        program, arrays, inputs = self._function._find(((*self._bound, *args), kwargs))
        if program is not self._program:
            raise TypeError(
                "This was compiled for other static arguments, or another tree structure. "
                "Pass those that `lower` got, or lower it again."
            )
        computed, result_def = program.run(self.compiled, self._function.__wrapped__, arrays)
        return result_def.unflatten(inputs, computed)


@dataclasses.dataclass(frozen=True)
class Lowered:
    """A function that is traced but not yet compiled."""

    lowered: jax.stages.Lowered
    _function: Jitted[..., Any]
    _program: Program
    _bound: tuple[Any, ...] = ()  # a method's `self`

    def as_text(self) -> str:
        """The program, as StableHLO."""
        return self.lowered.as_text()

    def compile(self, compiler_options: dict[str, Any] | None = None) -> Compiled:
        """A function of arguments like those that were lowered. XLA takes `compiler_options`."""
        compiled = self.lowered.compile(compiler_options)
        return Compiled(compiled, self._function, self._program, self._bound)


@overload
def filter_jit(
    fun: Callable[_P, _T], *, donate: _Donate = "none", trace: SpecLike = False, **jit_kwargs: Any
) -> Jitted[_P, _T]: ...
@overload
def filter_jit(
    *, donate: _Donate = "none", trace: SpecLike = False, **jit_kwargs: Any
) -> Callable[[Callable[_P, _T]], Jitted[_P, _T]]: ...
def filter_jit(
    fun: Any = None, *, donate: Any = "none", trace: SpecLike = False, **jit_kwargs: Any
) -> Any:
    """Compile a function. Arrays are traced, and every other leaf is static.

    An input that is returned unchanged, unless it was donated, comes back as the same object.
    Wrapping an equal function again reuses its compilations. Static leaves are compared by type
    and bits, so `1`, `1.0` and `True` differ. Static *fields* are compared as JAX does, by `==`.

    Args:
        fun: A function, method or callable module. Leave it out to get a decorator.
        donate: Whose buffers the computation may overwrite: `"none"`, `"all"` or
            `"all-except-first"`. `"warn"` and `"warn-except-first"` also report unused donations.
        trace: A spec for Python numbers to trace as well, over the arguments by parameter name,
            such as `"lr"` or `["lr", "config.decay"]`.
        **jit_kwargs: Passed to `jax.jit`.

    Returns:
        A function with the same arguments and results, and a `lower` method as in `jax.jit`.

    Examples:
        >>> @tfz.filter_jit(trace="lr")
        ... def decay(model, lr):
        ...     return {**model, "w": model["w"] * (1 - lr)}
        >>> decay({"act": "relu", "w": jnp.ones(2)}, lr=0.5)
        {'act': 'relu', 'w': Array([0.5, 0.5], dtype=float32)}

        `jax.export` takes only `jax.jit` of a function of arrays, so close over the rest:

        >>> of_arrays = jax.jit(lambda w: decay({"act": "relu", "w": w}, 0.5)["w"])
        >>> jax.export.export(of_arrays)(jnp.ones(2)).call(jnp.ones(2)).tolist()
        [0.5, 0.5]
    """
    if donate not in DONATIONS:
        raise ValueError(
            f"donate must be one of {', '.join(map(repr, DONATIONS))}, not {donate!r}."
        )
    for name in jit_kwargs.keys() & _REFUSED.keys():
        raise ValueError(f"filter_jit does not take {name}. {_REFUSED[name]}")
    if fun is None:
        return functools.partial(filter_jit, donate=donate, trace=trace, **jit_kwargs)
    if jit_kwargs:
        jax.jit(lambda: None, **jit_kwargs)  # reports a wrong keyword now, not at the first call
    compiler_options = jit_kwargs.pop("compiler_options", None) or {}
    options = _JitOptions(
        DONATIONS[donate],
        None if trace is False else as_spec(trace),
        tuple(sorted(jit_kwargs.items())),
        tuple(sorted(compiler_options.items())),
    )
    return Jitted(fun, options)
