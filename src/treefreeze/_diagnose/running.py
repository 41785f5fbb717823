"""Running a jaxpr on values that may make it raise or loop for ever, and always returning."""

import collections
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
    UNSIMPLIFIED_CODEGEN,
    ClosedJaxpr,
    primitive_name,
    while_layout,
)
from treefreeze._diagnose.sites import holds_a_loop
from treefreeze._jaxpr.atoms import Atom, atom_shape, is_inexact, is_plain_array
from treefreeze._jaxpr.primitives import CONTRACTIONS, CUSTOM_CALLS, PLAIN_CALLS
from treefreeze._jaxpr.walk import (
    bind,
    evaluate,
    map_sub_jaxprs,
    split_list,
    sub_jaxprs,
    with_equations,
)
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
_LONGEST_CHAIN = 16  # operations


def compiled(closed: ClosedJaxpr, *, in_a_loop: bool = False) -> ListFunction:
    """A program as a function that waits for its results, and so raises their errors.

    A `while` that does not end raises one too, whose message is `ENDLESS`.
    """
    # The quick compiler suits a solver's many small operations. The usual one reuses its kernels
    # from layer to layer.
    is_solver = in_a_loop or any(map(holds_a_loop, closed.eqns))
    is_cut = not is_solver and jax.default_backend() == "cpu"
    options = _AS_WRITTEN | (QUICK_CODEGEN if is_solver else UNSIMPLIFIED_CODEGEN)
    closed = _with_bounded_loops(closed)

    @functools.partial(jax.jit, compiler_options=options)
    def run(arrays: Operands, args: Operands) -> Operands:
        pairs = zip(closed.consts, arrays, strict=True)
        consts = [old if new is None else new for old, new in pairs]
        return (_in_short_chains if is_cut else evaluate)(closed.replace(consts=consts), args)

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


def _in_short_chains(closed: ClosedJaxpr, args: Operands) -> Operands:
    """`evaluate`, but a long chain of operations that is read more than once is stored.

    On a CPU, XLA would copy it into the kernel of each reader, and the time to compile would grow
    with the square of a model's depth.
    """
    read = ({x for x in eqn.invars if isinstance(x, Var)} for eqn in closed.eqns)
    readers = collections.Counter(var for variables in read for var in variables)
    lengths: dict[Var, int] = {}

    def step(eqn: JaxprEqn, operands: Operands) -> Operands:
        body = sub_jaxprs(eqn)[0] if primitive_name(eqn) in PLAIN_CALLS else None
        is_long = body is not None and len(body.eqns) > 2 * _LONGEST_CHAIN
        results = _in_short_chains(body, operands) if body and is_long else bind(eqn, operands)
        length = 1 + max((lengths.get(x, 0) for x in eqn.invars if isinstance(x, Var)), default=0)
        for i, var in enumerate(eqn.outvars):
            if length >= _LONGEST_CHAIN and readers[var] > 1 and is_inexact(var):
                # This changes nothing, and cannot be fused. XLA fuses across its own barrier.
                results[i] = jax.lax.sort(jnp.expand_dims(results[i], -1)).squeeze(-1)
            elif primitive_name(eqn) not in CONTRACTIONS:
                lengths[var] = length
        return results

    return evaluate(closed, args, step)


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
