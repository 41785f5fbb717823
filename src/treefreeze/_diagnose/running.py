"""Running a jaxpr on values that may make it raise or loop for ever, and always returning."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from treefreeze._compat import (
    CALLBACK_LOGGER,
    QUICK_CODEGEN,
    ClosedJaxpr,
    primitive_name,
    while_layout,
)
from treefreeze._diagnose.sites import holds_a_loop
from treefreeze._jaxpr.atoms import Atom, atom_shape, is_plain_array
from treefreeze._jaxpr.primitives import CUSTOM_CALLS, PLAIN_CALLS
from treefreeze._jaxpr.walk import bind, evaluate, map_sub_jaxprs, split_list, with_equations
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
# The time that XLA spends on fused operations grows with the square of a model's depth. But a
# solver has so many small operations that it compiles sooner with them fused.
_FOR_LAYERS = _AS_WRITTEN | {"xla_disable_hlo_passes": "algsimp,fusion"}
_FOR_SOLVERS = _AS_WRITTEN | QUICK_CODEGEN


def compiled(closed: ClosedJaxpr, *, in_a_loop: bool = False) -> ListFunction:
    """A program as a function that waits for its results, and so raises their errors.

    A `while` that does not end raises one too, whose message is `ENDLESS`.
    """
    is_solver = in_a_loop or any(map(holds_a_loop, closed.eqns))
    closed = _with_bounded_loops(closed)

    @functools.partial(jax.jit, compiler_options=_FOR_SOLVERS if is_solver else _FOR_LAYERS)
    def run(arrays: Operands, args: Operands) -> Operands:
        pairs = zip(closed.consts, arrays, strict=True)
        consts = [old if new is None else new for old, new in pairs]
        return evaluate(closed.replace(consts=consts), args)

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


def _with_bounded_loops(jaxpr: Any) -> Any:
    """The program is edited, because tracing a solver's loops again would take seconds."""
    eqns = []
    for eqn in jaxpr.eqns:
        name = primitive_name(eqn)
        if holds_a_loop(eqn) and name in {*CALLS, "cond", "scan", "while"}:
            eqn = map_sub_jaxprs(eqn, _with_bounded_loops)
        eqns += _with_counter(eqn) if name == "while" else [eqn]
    return with_equations(jaxpr, eqns)


def _with_counter(eqn: JaxprEqn) -> list[JaxprEqn]:
    """A `while` that also carries its number of steps, after the equation that starts that."""
    condition, body, _ = while_layout(eqn)
    (going,) = condition.jaxpr.outvars
    # Under `vmap` each example has a test of its own, and must have a counter too.
    start = _equation(lambda: jnp.zeros(atom_shape(going), jnp.int32))
    before, tested, after = (Var(start.outvars[0].aval) for _ in range(3))
    count, check = _equation(lambda n: n + 1, before), _equation(_checked, going, tested)
    test = _edited(condition, [*condition.jaxpr.invars, tested], [check], check.outvars)
    step = _edited(
        body, [*body.jaxpr.invars, before], [count], [*body.jaxpr.outvars, *count.outvars]
    )
    params = {**eqn.params, "cond_jaxpr": test, "body_jaxpr": step}
    return [start, eqn.replace([*eqn.invars, *start.outvars], [*eqn.outvars, after], params=params)]


def _equation(fun: Callable[..., Operand], *atoms: Atom) -> JaxprEqn:
    (call,) = jax.make_jaxpr(jax.jit(fun))(*(atom.aval for atom in atoms)).eqns
    return call.replace(list(atoms), [Var(call.outvars[0].aval)])


def _edited(
    closed: ClosedJaxpr, invars: list[Var], more: list[JaxprEqn], outvars: Sequence[Atom]
) -> ClosedJaxpr:
    debug_info = closed.jaxpr.debug_info.with_unknown_names()
    eqns = [*closed.eqns, *more]
    return with_equations(closed, eqns, invars=invars, outvars=outvars, debug_info=debug_info)


def _checked(going: Operand, steps: Operand) -> Operand:
    give_up = functools.partial(jax.pure_callback, _give_up, jax.ShapeDtypeStruct((), bool))
    is_endless = jnp.any(going & (steps >= _MOST_STEPS))
    return going & ~jax.lax.cond(is_endless, give_up, lambda x: x, is_endless)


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
        # Under `vmap` each example has a test of its own, and those that have ended stand still.
        flags = going(operands)
        return [
            jnp.where(jnp.expand_dims(flags, range(flags.ndim, new.ndim)), new, old)
            for new, old in zip(results, carry, strict=True)
        ]

    avals = [atom.aval for atom in eqn.invars]
    test = jax.make_jaxpr(lambda operands: jnp.any(going(operands)))(avals)
    if atom_shape(condition.jaxpr.outvars[0]):
        return test, jax.make_jaxpr(step)(avals), sum(sizes)
    invars = [*map(Var, avals[: sizes[0]]), *body.jaxpr.invars]
    return test, _edited(body, invars, [], body.jaxpr.outvars), sum(sizes)
