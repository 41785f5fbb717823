"""`filter_jit`: `jax.jit` for any arguments and results."""

import contextvars
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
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
import jax.numpy as jnp
from jaxtyping import Array

from treefreeze._calls.arguments import Call, by_name, first_by_position
from treefreeze._calls.tracing import watch_for_mutation
from treefreeze._calls.wrapper import Method, Wrapper
from treefreeze._filters.jit_cache import Programs, is_dynamic, picker, programs_of
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.spec import Spec
from treefreeze._tree.flatten import Skeleton, flatten, is_container, take_out
from treefreeze._tree.leaves import is_too_wide
from treefreeze._types import Operand, Operands, TreeDef

# A program is shared by equal functions and must keep none alive, so each call passes its own.
CALLER: contextvars.ContextVar[Callable[..., Any]] = contextvars.ContextVar("CALLER")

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


class Donation(NamedTuple):
    first: bool
    others: bool
    quiet: bool


DONATIONS = {
    "none": Donation(first=False, others=False, quiet=False),
    "all": Donation(first=True, others=True, quiet=True),
    "all-except-first": Donation(first=False, others=True, quiet=True),
    "warn": Donation(first=True, others=True, quiet=False),
    "warn-except-first": Donation(first=False, others=True, quiet=False),
}


@jax.tree_util.register_static
class ResultDef:
    """Where each leaf of a result comes from: compiled code, the call's inputs, or the trace."""

    def __init__(
        self, treedef: TreeDef, order: list[int], constants: list[Any], moved: dict[int, int]
    ) -> None:
        """Describe a result.

        Args:
            treedef: Its structure.
            order: Each leaf's position among the inputs, the constants and the computed arrays.
            constants: The static leaves that are not inputs.
            moved: For each computed array that is just a donated input, that input's position.
        """
        self._treedef, self._pick = treedef, picker(order)
        self._constants, self._moved = constants, moved

    def unflatten(self, inputs: list[Any], computed: Operands) -> Any:
        for output, position in self._moved.items():
            # Donation does not consume a NumPy array, and the device's copy of it was rounded.
            if is_too_wide(inputs[position]):
                computed[output] = inputs[position]
        return self._treedef.unflatten(self._pick(inputs + self._constants + computed))


def flatten_result(
    result: Any, inputs: Sequence[Any] = (), donated: Sequence[Operand] = ()
) -> tuple[Operands, ResultDef]:
    """The arrays that compiled code must return for `result`, and all else that is in it."""
    leaves, treedef = flatten(result)
    given = {id(x): position for position, x in enumerate(inputs)}
    kept = given.keys() - set(map(id, donated))
    constants = [x for x in leaves if id(x) not in kept and not is_dynamic(x)]
    computed = [x for x in leaves if id(x) not in kept and is_dynamic(x)]
    constant, output = itertools.count(len(inputs)), itertools.count(len(inputs) + len(constants))
    order = [
        given[id(x)] if id(x) in kept else next(output if is_dynamic(x) else constant)
        for x in leaves
    ]
    moved = {i: given[id(x)] for i, x in enumerate(computed) if id(x) in given}
    return computed, ResultDef(treedef, order, constants, moved)


class Program:
    """`jax.jit` of a function of the call's arrays followed by the function's own."""

    def __init__(
        self, skeleton: Skeleton, own: int, name: str, donation: Donation, jit_kwargs: Any
    ) -> None:
        count = len(skeleton.missing)
        arguments = skeleton.treedef.children()[0].children()
        first = arguments[0].num_leaves if arguments else 0
        flags = [donation.first if p < first else donation.others for p in skeleton.missing]
        donated = [i for i, flag in enumerate(flags + [donation.others] * own) if flag]

        def flat(*arrays: Array) -> tuple[list[Array], ResultDef]:
            fun = take_out(CALLER.get(), is_dynamic)[1](arrays[count:])
            leaves = skeleton.leaves(arrays[:count])
            args, kwargs = call = skeleton.treedef.unflatten(leaves)
            check_mutation = watch_for_mutation({"self": fun, **by_name(fun, call)}, "filter_jit")
            result = fun(*args, **kwargs)
            check_mutation(result)
            return flatten_result(result, [*leaves, *arrays[count:]], [arrays[i] for i in donated])

        flat.__name__ = flat.__qualname__ = name
        self.jitted = jax.jit(flat, donate_argnums=donated, **jit_kwargs)
        self._donated = donated
        self._quiet = donation.quiet

    def run(self, compiled: Any, fun: Callable[..., Any], arrays: Sequence[Any]) -> Any:
        """Call `compiled`, which is `self.jitted` or one of its stages, on behalf of `fun`."""
        token = CALLER.set(fun)
        try:
            if not self._donated:
                return compiled(*arrays)
            with warnings.catch_warnings():
                if self._quiet:
                    warnings.filterwarnings("ignore", "Some donated buffers were not usable")
                return compiled(*self._without_repeats(arrays))
        finally:
            CALLER.reset(token)

    def _without_repeats(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Copy any donated array that is also another argument, which XLA would refuse."""
        if len(set(map(id, arrays))) == len(arrays):
            return arrays
        arrays, donated = list(arrays), set(self._donated)
        seen = {id(array) for i, array in enumerate(arrays) if i not in donated}
        for i in self._donated:
            if id(arrays[i]) in seen and isinstance(arrays[i], jax.Array):
                arrays[i] = jnp.copy(arrays[i])
            seen.add(id(arrays[i]))
        return arrays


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
        programs, own = self._cached or programs_of(fun, options, options.trace)
        program, arrays, leaves = programs.find(fun, call, self._build, abstract)
        return (program, arrays + own, [*leaves, *own]) if own else (program, arrays, leaves)

    @functools.cached_property
    def _cached(self) -> tuple[Programs[Program], tuple[Any, ...]] | None:
        """The programs of a plain function; `None` for a module, which may change between calls."""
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
