"""Tracing a call, whatever its arguments hold, and noticing what an NNX model changes in it."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

import jax

from treefreeze._errors import listed, quoted, warn
from treefreeze._jaxpr.walk import trace_closure
from treefreeze._tree import containers
from treefreeze._tree.flatten import flatten, take_out
from treefreeze._tree.leaves import describe, is_array, is_traced
from treefreeze._tree.outline import Outline
from treefreeze._types import Operand, Operands, PyTree

NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)

_OURS, _JAX = Path(__file__).parents[1], Path(jax.__file__).parent


@dataclasses.dataclass(frozen=True)
class TracedCall:
    """A call, as a program from the arrays that it reads to the arrays that it makes.

    Attributes:
        program: Returns the result's traced leaves, then the new values of NNX variables.
        inputs: The arrays that the call closed over, which the program takes first.
        main: How many of the program's outputs are not auxiliary. They come first.
        finish: From the program's outputs to the call's result. It also updates the variables.
    """

    program: Any
    inputs: list[Any]
    main: int
    finish: Callable[[list[Any]], Any]


def trace_call(
    transform: str, fun: Any, args: Any, kwargs: Any, has_aux: bool, avals: Sequence[Any] = ()
) -> TracedCall:
    """Trace `fun(*args, **kwargs)`. The arguments are closed over, so they arrive as they are.

    Arrays of the types `avals` come before them, and are the program's last inputs.
    """
    call, noted = (fun, args, kwargs), []

    def run(*abstract: Any) -> list[Any]:
        own = own_nnx_objects(call)
        variables, check_mutation = (
            containers.nnx_variables(own),
            watch_for_mutation(own, transform),
        )
        before = list(map(containers.read_variable, variables))
        result = own[0](*abstract, *own[1], **own[2])
        after = map(containers.read_variable, variables)
        changes = {i: value for i, value in enumerate(after) if value is not before[i]}
        arrays, rebuild = take_out((result, changes), is_traced)
        main = take_out(value_and_aux(result)[0] if has_aux else result, is_traced)[0]
        noted.extend([len(main), rebuild])
        for i in changes:  # These are carried out, so only other changes deserve a warning.
            containers.write_variable(variables[i], before[i])
        check_mutation(result)
        return arrays

    def finish(outputs: Operands) -> Any:
        result, changes = noted[1](outputs)
        variables = containers.nnx_variables(call) if changes else []
        for i, value in changes.items():
            containers.write_variable(variables[i], value)
        return result

    program, inputs = explain_concretization(transform, lambda: trace_closure(run, *avals))
    return TracedCall(program, inputs, noted[0], finish)


def own_nnx_objects(tree: PyTree) -> PyTree:
    """The tree with copies of its NNX objects, since a trace may change only those made in it."""
    if not containers.nnx_objects(tree):
        return tree
    outline = Outline(tree)
    return outline.unflatten(outline.leaves)


def explain_concretization(transform: str, run: Callable[[], Any]) -> Any:
    """Call `run`. If it needs the value of a tracer, add a note on why it has none."""
    try:
        return run()
    except NEEDS_A_VALUE as error:
        error.add_note(
            f"{transform} traces the function as jax.jit does, so Python cannot read an array's "
            "value in it. Choose with jnp.where or jax.lax.cond instead, and compute with "
            "jax.numpy in place of NumPy or math."
        )
        raise


def value_and_aux(
    result: Any, expected: str = "with has_aux=True, (value, aux)"
) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"The function returned {describe(result)}, not a pair: {expected}.")
    return result[0], result[1]


class ShortTraceback:
    """A context that drops this library's inner frames from the traceback of an error.

    Like JAX's own frames, they are kept under `JAX_TRACEBACK_FILTERING=off`.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, first: TracebackType | None) -> None:
        if first is None or jax.config.jax_traceback_filtering == "off":  # pyright: ignore[reportAttributeAccessIssue]
            return
        entries = [first]
        while entries[-1].tb_next:
            entries.append(entries[-1].tb_next)
        users = [i for i, entry in enumerate(entries) if not _is_in(entry, _OURS, _JAX)]
        kept = [
            entry
            for i, entry in enumerate(entries)
            if not (0 < i < max(users, default=0) and _is_in(entry, _OURS))
        ]
        for entry, following in itertools.pairwise(kept):
            entry.tb_next = following


def _is_in(entry: TracebackType, *packages: Path) -> bool:
    return any(map(Path(entry.tb_frame.f_code.co_filename).is_relative_to, packages))


def watch_for_mutation(inputs: PyTree, transform: str) -> Callable[[PyTree], None]:
    """Note the values of the NNX objects in `inputs`, which are the transform's own copies.

    Returns:
        A function to call with the outputs. It warns of changes that they do not carry out.
    """
    if not containers.nnx_objects(inputs):
        return lambda _: None
    outermost = Outline(inputs, containers.is_nnx_object)
    pairs = zip(outermost.names, outermost.leaves, strict=True)
    objects = {name: value for name, value in pairs if containers.is_nnx_object(value)}
    before = {id(leaf): leaf for leaf in flatten(objects)[0]}

    def check(outputs: PyTree) -> None:
        returned = {type(holder) for _, holder, _ in _held_arrays(containers.nnx_objects(outputs))}
        lost = [
            quoted(name)
            for name, holder, leaf in _held_arrays(objects)
            if id(leaf) not in before and type(holder) not in returned
        ]
        if lost:
            warn(
                f"An NNX model changed {listed(lost)} inside {transform} and was not returned, so "
                "the change is lost. Return the model too, or use treefreeze.Trainer or nnx.jit, "
                "which carry such changes; or call model.eval() to stop them."
            )

    return check


def _held_arrays(tree: PyTree) -> list[tuple[str, Any, Operand]]:
    """Each array's name, the container directly above it, and the array."""
    return [
        (child.name, node.value, child.value)
        for node in Outline(tree).root.walk()
        for child in node.children or ()
        if child.children is None and is_array(child.value)
    ]
