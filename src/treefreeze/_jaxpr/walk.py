"""Running, inspecting and editing jaxprs, in the same way on every supported version of JAX."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.core
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.ref import AbstractRef

from treefreeze._compat import (
    ClosedJaxpr,
    bind_arguments,
    changed_params,
    close,
    is_named_axis_effect,
    params_of,
)
from treefreeze._jaxpr.atoms import Atom, is_plain_array
from treefreeze._jaxpr.primitives import PLAIN_CALLS
from treefreeze._types import Operand, Operands, PyTree

_Bodies = Callable[[JaxprEqn], Sequence[Jaxpr | ClosedJaxpr]]

# An equation, after those that enclose it.
Nesting = tuple[JaxprEqn, ...]


def apply(eqn: JaxprEqn, operands: Sequence[Any], **changes: Any) -> Any:
    """Apply an equation's primitive to new operands. `changes` replace some of its parameters."""
    functions, params = bind_arguments(eqn.primitive, changed_params(eqn, changes))
    with eqn.ctx.manager:
        return eqn.primitive.bind(*functions, *operands, **params)


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> Operands:
    """`apply`, under the equation's own source line and name scope, and always giving a list."""
    with source_of(eqn):
        results = apply(eqn, operands)
    return list(results) if eqn.primitive.multiple_results else [results]


def source_of(eqn: JaxprEqn) -> contextlib.AbstractContextManager[None]:
    """A context in which new operations are attributed to the line and scope of `eqn`."""
    scope = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=scope)


def read(env: Mapping[Var, Any], atom: Atom) -> Any:
    return atom.val if isinstance(atom, Literal) else env[atom]


def inputs_of(closed: ClosedJaxpr, args: Sequence[Any]) -> dict[Var, Any]:
    """The values of a jaxpr's constants and arguments, by their variables."""
    variables = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
    return dict(zip(variables, [*closed.consts, *args], strict=True))


def evaluate(
    closed: ClosedJaxpr,
    args: Sequence[Any],
    step: Callable[[JaxprEqn, list[Any]], Sequence[Any]] = bind,
) -> list[Any]:
    """Run a jaxpr, with `step(eqn, operands)` in place of each equation."""
    jaxpr, env = closed.jaxpr, inputs_of(closed, args)
    for eqn in jaxpr.eqns:
        results = step(eqn, [read(env, atom) for atom in eqn.invars])
        env.update(zip(eqn.outvars, results, strict=True))
    return [read(env, atom) for atom in jaxpr.outvars]


def trace_closure(fun: Callable[..., list[Any]], *avals: Any) -> tuple[ClosedJaxpr, Operands]:
    """Trace a function, and turn the arrays that it closes over into its jaxpr's first inputs."""
    closed = jax.make_jaxpr(fun)(*avals)
    jaxpr = closed.jaxpr
    debug_info = jaxpr.debug_info.with_unknown_names()
    invars = [*jaxpr.constvars, *jaxpr.invars]
    lifted = Jaxpr([], invars, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, debug_info, jaxpr.is_high)
    return close(lifted), list(closed.consts)


def sub_jaxprs(eqn: JaxprEqn) -> list[ClosedJaxpr]:
    """The jaxprs among an equation's parameters: a call's body, a `cond`'s branches and so on."""
    return [
        close(item)
        for value in params_of(eqn).values()
        for item in (value if isinstance(value, tuple) else (value,))
        # Lineax keeps an operator's jaxpr there, without the constants that it needs to run.
        if isinstance(item, ClosedJaxpr) or (isinstance(item, Jaxpr) and not item.constvars)
    ]


def function_name(eqn: JaxprEqn) -> str:
    """The name of the function that an equation with one sub-jaxpr calls."""
    return sub_jaxprs(eqn)[0].jaxpr.debug_info.func_name


def with_equations(jaxpr: Any, eqns: Sequence[JaxprEqn], **changes: Any) -> Any:
    """A copy of an open or closed jaxpr that has other equations."""
    if isinstance(jaxpr, Jaxpr):
        return jaxpr.replace(eqns=list(eqns), **changes)
    return ClosedJaxpr(jaxpr.jaxpr.replace(eqns=list(eqns), **changes), jaxpr.consts)


def map_sub_jaxprs(eqn: JaxprEqn, rewrite: Callable[[Any], Any]) -> JaxprEqn:
    """A copy of an equation with `rewrite` applied to each of its open or closed sub-jaxprs."""

    def visit(value: Any) -> Any:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return rewrite(value)
        return tuple(map(visit, value)) if type(value) is tuple else value

    changes = {name: visit(value) for name, value in params_of(eqn).items()}
    return eqn.replace(params=changed_params(eqn, changes))


def inline_calls(
    closed: ClosedJaxpr, also: Callable[[JaxprEqn], bool] = lambda _: False
) -> ClosedJaxpr:
    """Replace every nested `jit`, and the calls that `also` picks, by their equations.

    Loops and branches are not entered.
    """
    consts: dict[Var, Any] = {}
    eqns: list[JaxprEqn] = []

    def splice(
        callee: ClosedJaxpr, operands: Sequence[Atom], scope: source_info_util.NameStack
    ) -> list[Atom]:
        # JAX reuses one jaxpr for every call of a function, so each copy needs its own variables.
        renamed: dict[Var, Atom] = dict(zip(callee.jaxpr.invars, operands, strict=True))

        def rename(atoms: Sequence[Atom]) -> list[Atom]:
            return [atom if isinstance(atom, Literal) else renamed[atom] for atom in atoms]

        for var, value in zip(callee.jaxpr.constvars, callee.consts, strict=True):
            renamed[var] = fresh = Var(var.aval)
            consts[fresh] = value
        for eqn in callee.jaxpr.eqns:
            source = eqn.source_info.replace(name_stack=scope + eqn.source_info.name_stack)
            if eqn.primitive.name in PLAIN_CALLS or also(eqn):
                results = splice(sub_jaxprs(eqn)[0], rename(eqn.invars), source.name_stack)
            else:
                results = [Var(var.aval) for var in eqn.outvars]
                eqns.append(eqn.replace(rename(eqn.invars), results, source_info=source))
            renamed.update(zip(eqn.outvars, results, strict=True))
        return rename(callee.jaxpr.outvars)

    jaxpr = closed.jaxpr
    outvars = splice(closed, jaxpr.invars, source_info_util.NameStack())
    unchanged = jaxpr.effects, jaxpr.debug_info, jaxpr.is_high
    flat = Jaxpr(list(consts), jaxpr.invars, outvars, eqns, *unchanged)
    return ClosedJaxpr(flat, list(consts.values()))


def split_list(items: Iterable[Any], *sizes: int) -> list[list[Any]]:
    """Cut a list into parts of the given sizes, and the rest."""
    rest, parts = list(items), []
    for size in sizes:
        parts.append(rest[:size])
        rest = rest[size:]
    return [*parts, rest]


def all_jaxprs(eqn: JaxprEqn) -> list[Jaxpr | ClosedJaxpr]:
    """`sub_jaxprs`, and also those that other libraries' primitives hold and that cannot be run."""
    return [x for x in jax.tree.leaves(params_of(eqn)) if isinstance(x, Jaxpr | ClosedJaxpr)]


def nested(eqns: Iterable[JaxprEqn], bodies: _Bodies = sub_jaxprs) -> Iterator[Nesting]:
    """These equations and all that are inside their `bodies`, at any depth."""
    for eqn in eqns:
        yield (eqn,)
        for body in bodies(eqn):
            yield from ((eqn, *path) for path in nested(body.eqns, bodies))


def any_nested(
    eqns: Iterable[JaxprEqn], test: Callable[[JaxprEqn], bool], bodies: _Bodies = sub_jaxprs
) -> bool:
    """Whether `test` is true of any of the `nested` equations."""
    return any(test(path[-1]) for path in nested(eqns, bodies))


def scan_like(
    eqn: JaxprEqn, step: Callable[..., Any], carry: PyTree, xs: PyTree, *, backward: bool = False
) -> tuple[PyTree, PyTree]:
    """A `scan` of `step` over the steps of `eqn`, in their order or `backward`."""
    length, reverse, unroll = (eqn.params[key] for key in ("length", "reverse", "unroll"))
    return jax.lax.scan(step, carry, xs, length, reverse != backward, unroll)


def switch(eqn: JaxprEqn, visit: Callable[..., Any], index: Operand, args: Operands) -> PyTree:
    """A `cond` with `visit(branch, args)` in place of each branch."""
    branches = [functools.partial(visit, branch) for branch in sub_jaxprs(eqn)]
    platforms = eqn.params.get("branches_platforms")
    if platforms is None:
        return jax.lax.switch(index, branches, args)
    pairs = zip(platforms, branches, strict=True)
    by_name = {name: branch for names, branch in pairs for name in names or ["default"]}
    return jax.lax.platform_dependent(args, **by_name)


def has_side_effects(eqn: JaxprEqn) -> bool:
    # An operation may write to a mutable reference without declaring it.
    if any(isinstance(atom.aval, AbstractRef) for atom in eqn.invars):
        return True
    # JAX also records the use of a named axis as an effect, but that can be repeated freely.
    return not all(map(is_named_axis_effect, eqn.effects))


def only_reports(eqn: JaxprEqn) -> bool:
    """Whether an equation has no results, as a print or a check has, so that none depends on it."""
    return not eqn.outvars and all(map(is_plain_array, eqn.invars))


def silence(eqn: JaxprEqn) -> JaxprEqn:
    """The equation without the prints inside it. Effects that return a value remain."""
    if not (has_side_effects(eqn) and sub_jaxprs(eqn)):
        return eqn
    quiet = map_sub_jaxprs(eqn, silence_jaxpr)
    remaining = any(body.effects for body in sub_jaxprs(quiet))
    return quiet if remaining else quiet.replace(effects=frozenset())


def silence_jaxpr(jaxpr: Any) -> Any:
    eqns = [silence(eqn) for eqn in close(jaxpr).jaxpr.eqns if not only_reports(eqn)]
    remaining = any(eqn.effects for eqn in eqns)
    return with_equations(jaxpr, eqns, effects=jaxpr.effects if remaining else frozenset())
