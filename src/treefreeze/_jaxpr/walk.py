"""Run, open and rewrite jaxprs, in the same way on every supported version of JAX."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.extend import core, source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from treefreeze._compat import bind_arguments
from treefreeze._jaxpr.primitives import PLAIN_CALLS

# In newer JAX this is an undeclared alias of `Jaxpr`.
ClosedJaxpr = core.ClosedJaxpr  # pyright: ignore[reportPrivateImportUsage]
Atom = Var | Literal

# An equation, after those that enclose it.
Nesting = tuple[JaxprEqn, ...]


def bind(eqn: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """Apply an equation to new operands, keeping its source line, name scope and context.

    `changes` replace parameters of the equation.
    """
    functions, params = bind_arguments(eqn.primitive, {**eqn.params, **changes})
    with source_of(eqn), eqn.ctx.manager:
        results = eqn.primitive.bind(*functions, *operands, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def source_of(eqn: JaxprEqn) -> Any:
    """A context in which new operations are attributed to the line and scope of `eqn`."""
    scope = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=scope)


def read(env: dict[Var, Any], atom: Atom) -> Any:
    return atom.val if isinstance(atom, Literal) else env[atom]


def evaluate(
    closed: ClosedJaxpr,
    args: Sequence[Any],
    step: Callable[[JaxprEqn, list[Any]], Sequence[Any]] = bind,
) -> list[Any]:
    """Run a jaxpr, with `step(eqn, operands)` in place of each equation."""
    jaxpr = closed.jaxpr
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))
    for eqn in jaxpr.eqns:
        results = step(eqn, [read(env, atom) for atom in eqn.invars])
        env.update(zip(eqn.outvars, results, strict=True))
    return [read(env, atom) for atom in jaxpr.outvars]


def trace(fun: Callable[..., list[Any]], *avals: Any) -> tuple[ClosedJaxpr, list[Any]]:
    """A function's program, and the arrays that it closes over, which are its first inputs."""
    closed = jax.make_jaxpr(fun)(*avals)
    jaxpr = closed.jaxpr
    debug_info = jaxpr.debug_info.with_unknown_names()
    invars = [*jaxpr.constvars, *jaxpr.invars]
    lifted = Jaxpr([], invars, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, debug_info)
    return close(lifted), list(closed.consts)


def close(jaxpr: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
    """Older JAX has two types, and `checkpoint` holds the open one. Newer JAX has one."""
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def sub_jaxprs(eqn: JaxprEqn) -> list[ClosedJaxpr]:
    """The jaxprs among an equation's parameters: a call's body, a `cond`'s branches and so on."""
    return [
        close(item)
        for value in eqn.params.values()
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

    return eqn.replace(params={name: visit(value) for name, value in eqn.params.items()})


def inline_calls(
    closed: ClosedJaxpr, also: Callable[[JaxprEqn], bool] = lambda _: False
) -> ClosedJaxpr:
    """Replace every nested `jit`, and the calls that `also` picks, by their equations.

    Loops and branches are not entered.
    """
    consts: dict[Var, Any] = {}
    eqns: list[JaxprEqn] = []

    def splice(callee: ClosedJaxpr, operands: Sequence[Atom], scope: Any) -> list[Atom]:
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
    flat = Jaxpr(list(consts), jaxpr.invars, outvars, eqns, jaxpr.effects, jaxpr.debug_info)
    return ClosedJaxpr(flat, list(consts.values()))


def dot_axes(eqn: JaxprEqn) -> list[dict[int, int]]:
    """For each operand of a `dot_general`, the result's axis for each axis that is not summed."""
    # The result has the batch axes, then the left operand's free axes, then the right one's.
    summed, batches = eqn.params["dimension_numbers"]
    maps, start = [], len(batches[0])
    for atom, contracted, batch in zip(eqn.invars, summed, batches, strict=True):
        free = [axis for axis in range(len(atom_shape(atom))) if axis not in (*contracted, *batch)]
        maps.append({int(axis): i for i, axis in (*enumerate(batch), *enumerate(free, start))})
        start += len(free)
    return maps


def split(items: Iterable[Any], *sizes: int) -> list[list[Any]]:
    """Cut a list into parts of the given sizes, and the rest."""
    rest, parts = list(items), []
    for size in sizes:
        parts.append(rest[:size])
        rest = rest[size:]
    return [*parts, rest]


def atom_shape(atom: Atom) -> tuple[Any, ...]:
    """Its lengths are integers, except for symbolic ones under `jax.export`."""
    return getattr(atom.aval, "shape", ())


def is_plain_array(atom: Atom) -> bool:
    """Whether this is a plain array, rather than a mutable reference or a token."""
    return isinstance(atom.aval, jax.core.ShapedArray)


def is_inexact(atom: Atom) -> bool:
    """Whether this is an array of floats or complex numbers, and so can have a derivative."""
    aval: Any = atom.aval
    return is_plain_array(atom) and jnp.issubdtype(aval.dtype, jnp.inexact)


def is_complex(atom: Atom) -> bool:
    aval: Any = atom.aval
    return is_inexact(atom) and jnp.issubdtype(aval.dtype, jnp.complexfloating)


def nested(eqn: JaxprEqn) -> Iterator[Nesting]:
    """Every equation inside this one, whichever library's primitive it is."""
    for body in jax.tree.leaves(eqn.params):
        for inner in body.eqns if isinstance(body, Jaxpr | ClosedJaxpr) else ():
            yield (inner,)
            yield from ((inner, *path) for path in nested(inner))


def while_layout(eqn: JaxprEqn) -> tuple[ClosedJaxpr, ClosedJaxpr, tuple[int, int]]:
    """A `while`'s condition, its body, and how many constants each of them takes."""
    params = eqn.params
    counts = params["cond_nconsts"], params["body_nconsts"]
    return params["cond_jaxpr"], params["body_jaxpr"], counts


def switch(eqn: JaxprEqn, visit: Callable[..., Any], index: Any, args: list[Any]) -> Any:
    """A `cond` with `visit(branch, args)` in place of each branch."""
    branches = [functools.partial(visit, branch) for branch in sub_jaxprs(eqn)]
    platforms = eqn.params.get("branches_platforms")
    if platforms is None:
        return jax.lax.switch(index, branches, args)
    pairs = zip(platforms, branches, strict=True)
    by_name = {name: branch for names, branch in pairs for name in names or ["default"]}
    return jax.lax.platform_dependent(args, **by_name)


def has_side_effects(eqn: JaxprEqn) -> bool:
    # JAX also records the use of a named axis as an effect, but that can be repeated freely.
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def only_reports(eqn: JaxprEqn) -> bool:
    """Whether an equation is a print, a check or the like, on which no value can depend."""
    return not eqn.outvars and all(map(is_plain_array, eqn.invars))


def silence(eqn: JaxprEqn) -> JaxprEqn:
    """An equation without the prints inside it. Effects that return a value remain."""
    if not (has_side_effects(eqn) and sub_jaxprs(eqn)):
        return eqn
    quiet = map_sub_jaxprs(eqn, silence_jaxpr)
    remaining = any(body.effects for body in sub_jaxprs(quiet))
    return quiet if remaining else quiet.replace(effects=frozenset())


def silence_jaxpr(jaxpr: Any) -> Any:
    eqns = [silence(eqn) for eqn in close(jaxpr).jaxpr.eqns if not only_reports(eqn)]
    remaining = any(eqn.effects for eqn in eqns)
    return with_equations(jaxpr, eqns, effects=jaxpr.effects if remaining else frozenset())
