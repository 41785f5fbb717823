"""Turning one call of a function into a program, whatever its arguments and results hold."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from treefreeze._jaxprs.walk import trace
from treefreeze._transforms.differentiate import value_and_aux
from treefreeze._transforms.mutation import watch
from treefreeze._trees import containers
from treefreeze._trees.flatten import extract, flatten

_NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@dataclasses.dataclass(frozen=True)
class TracedCall:
    """A call, as a program from the arrays that it reads to the arrays that it makes.

    Attributes:
        program: Returns the result's traced leaves, then the new values of NNX variables.
        inputs: What the program takes.
        main: How many of the program's outputs are not auxiliary. They come first.
        finish: From the program's outputs to the call's result. It also updates the variables.
    """

    program: Any
    inputs: list[Any]
    main: int
    finish: Callable[[list[Any]], Any]


def trace_call(transform: str, fun: Any, args: Any, kwargs: Any, has_aux: bool) -> TracedCall:
    """Trace `fun(*args, **kwargs)`. The arguments are closed over, so they arrive as they are."""
    call, noted = (fun, args, kwargs), []

    def run() -> list[Any]:
        own = own_nnx_objects(call)
        variables, check_mutation = containers.nnx_variables(own), watch(own, transform)
        before = list(map(containers.read_variable, variables))
        result = own[0](*own[1], **own[2])
        after = map(containers.read_variable, variables)
        changes = {i: value for i, value in enumerate(after) if value is not before[i]}
        arrays, rebuild = extract((result, changes))
        main = extract(value_and_aux(result)[0] if has_aux else result)[0]
        noted.extend([len(main), rebuild])
        for i in changes:  # These are carried out, so only other changes deserve a warning.
            containers.write_variable(variables[i], before[i])
        check_mutation(result)
        return arrays

    def finish(outputs: list[Any]) -> Any:
        result, changes = noted[1](outputs)
        variables = containers.nnx_variables(call) if changes else []
        for i, value in changes.items():
            containers.write_variable(variables[i], value)
        return result

    program, inputs = explain_concretization(transform, lambda: trace(run))
    return TracedCall(program, inputs, noted[0], finish)


def own_nnx_objects(tree: Any) -> Any:
    """NNX lets a trace change only the objects made in it, so it needs copies of them."""
    if not containers.nnx_objects(tree):
        return tree
    return containers.shared_variables(tree)[1](flatten(tree)[0])


def explain_concretization(transform: str, run: Callable[[], Any]) -> Any:
    try:
        return run()
    except _NEEDS_A_VALUE as error:
        error.add_note(
            f"{transform} traces the function as jax.jit does, so Python cannot read an array's "
            "value in it. Choose with jnp.where or jax.lax.cond instead."
        )
        raise
