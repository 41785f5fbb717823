"""Running a jaxpr on values that may make it raise or loop for ever, and always returning."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from treefreeze._compat import CALLBACK_LOGGER, ClosedJaxpr, primitive_name, while_layout
from treefreeze._diagnose.sites import holds_a_loop
from treefreeze._jaxpr.atoms import atom_shape, is_plain_array
from treefreeze._jaxpr.primitives import CUSTOM_CALLS, PLAIN_CALLS
from treefreeze._jaxpr.walk import bind, evaluate, map_sub_jaxprs, split_list, sub_jaxprs
from treefreeze._types import ListFunction, Operand, Operands

CALLS = PLAIN_CALLS | CUSTOM_CALLS | {"remat2"}
_MOST_STEPS = 1_000_000
ENDLESS = f"A loop has not ended after {_MOST_STEPS:,} steps."
# What JAX raises when a callback does, as in Equinox's `error_if`. Which one depends on the caller.
RUNTIME_ERRORS = (RuntimeError, ValueError)
# XLA's algebra and its wider intermediate values can hide a NaN that an eager gradient has. Code
# that runs only a few times is not worth optimising either.
_AS_WRITTEN = {
    "xla_disable_hlo_passes": "algsimp",
    "xla_allow_excess_precision": False,
    "xla_backend_optimization_level": 0,
}


def compiled(closed: ClosedJaxpr) -> ListFunction:
    """A program as a function that waits for its results, and so raises their errors.

    A `while` that does not end raises one too, whose message is `ENDLESS`.
    """

    @functools.partial(jax.jit, compiler_options=_AS_WRITTEN)
    def run(arrays: Operands, args: Operands) -> Operands:
        pairs = zip(closed.consts, arrays, strict=True)
        consts = [old if new is None else new for old, new in pairs]
        return evaluate(closed.replace(consts=consts), args, _bounded)

    pairs = zip(closed.jaxpr.constvars, closed.consts, strict=True)
    arrays = [const if is_plain_array(var) else None for var, const in pairs]
    return lambda args: jax.block_until_ready(run(arrays, list(args)))


def compiled_equation(eqn: JaxprEqn) -> ListFunction:
    return compiled(jax.make_jaxpr(functools.partial(bind, eqn))([x.aval for x in eqn.invars]))


@contextlib.contextmanager
def errors_silenced() -> Iterator[None]:
    """A context in which NaNs do not raise, and an error that a callback raises is not logged."""

    def drop(record: logging.LogRecord) -> bool:
        return record.exc_info is None

    logger = logging.getLogger(CALLBACK_LOGGER)
    logger.addFilter(drop)
    try:
        with jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
            yield
    finally:
        logger.removeFilter(drop)


def _bounded(eqn: JaxprEqn, operands: Operands) -> Operands:
    name = primitive_name(eqn)
    if not holds_a_loop(eqn):
        return bind(eqn, operands)
    if name in CALLS:
        return evaluate(sub_jaxprs(eqn)[0], operands, _bounded)
    if name in ("cond", "scan"):
        return bind(map_sub_jaxprs(eqn, _with_bounded_loops), operands)
    if name != "while":
        return bind(eqn, operands)
    test, step, count = while_programs(eqn)
    consts, carry = split_list(operands, count)

    def goes_on(state: tuple[Operand, Operands]) -> Operand:
        (going,) = evaluate(test, [*consts, *state[1]], _bounded)
        give_up = functools.partial(jax.pure_callback, _give_up, jax.ShapeDtypeStruct((), bool))
        return jax.lax.cond(going & (state[0] >= _MOST_STEPS), give_up, lambda x: x, going)

    def advance(state: tuple[Operand, Operands]) -> Any:
        return state[0] + 1, evaluate(step, [*consts, *state[1]], _bounded)

    return jax.lax.while_loop(goes_on, advance, (0, carry))[1]


def _with_bounded_loops(closed: ClosedJaxpr) -> ClosedJaxpr:
    return jax.make_jaxpr(lambda args: evaluate(closed, args, _bounded))(closed.in_avals)


def _give_up(_: Operand) -> NoReturn:
    raise RuntimeError(ENDLESS)


def while_programs(eqn: JaxprEqn) -> tuple[ClosedJaxpr, ClosedJaxpr, int]:
    """A `while`'s test and step as jaxprs of all its operands, and its number of constants."""
    condition, body, sizes = while_layout(eqn)

    def going(operands: Operands) -> Operand:
        consts, _, carry = split_list(operands, *sizes)
        return evaluate(condition, [*consts, *carry])[0]

    def step(operands: Operands) -> Operands:
        _, consts, carry = split_list(operands, *sizes)
        results = evaluate(body, [*consts, *carry])
        if not atom_shape(condition.jaxpr.outvars[0]):
            return results
        # Under `vmap` each example has a test of its own, and those that have ended stand still.
        flags = going(operands)
        return [
            jnp.where(jnp.expand_dims(flags, range(flags.ndim, new.ndim)), new, old)
            for new, old in zip(results, carry, strict=True)
        ]

    avals = [atom.aval for atom in eqn.invars]
    test = jax.make_jaxpr(lambda operands: jnp.any(going(operands)))(avals)
    return test, jax.make_jaxpr(step)(avals), sum(sizes)
