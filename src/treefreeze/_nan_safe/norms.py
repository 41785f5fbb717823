"""The root of a sum of squares, whose gradient at zero is undefined but bounded.

So a cotangent of exactly zero cancels it, as in `norm(x) ** 2`. The zeros that this passes back are
ordinary ones: an infinite derivative before the norm, as in `norm(sqrt(x)) ** 2`, still makes a
NaN.

That holds only where the program does not *jump*. At a jump, which JAX's derivative does not see, a
cotangent can be zero at the point and far from zero beside it, as that of the root in `sign(x) *
sqrt(x * x)` is. A choice such as `where(x > 0, 1, -1)` is a jump too, at `x = 0`. One that singles
out a point, as `x == 0` and `norm(x) > 0` do, is not: it gives the branch taken.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, mlir

from treefreeze._compat import ClosedJaxpr, primitive_name, scan_layout
from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.atoms import Atom, atom_shape, is_among, is_complex, is_inexact
from treefreeze._jaxpr.dataflow import dependents, perturbed_variables
from treefreeze._jaxpr.walk import any_nested, bind, split_list, sub_jaxprs
from treefreeze._nan_safe.constants import constant_zero, routed
from treefreeze._nan_safe.hazards import Sign
from treefreeze._nan_safe.masks import (
    ALL,
    Mask,
    by_lane,
    complement,
    dense,
    intersection,
    is_partial,
    reshaped_for,
    union,
)
from treefreeze._nan_safe.probe import NoRule, Probe, body_context, loop_context
from treefreeze._types import ListFunction, Operand, Operands

_DEPTH = 24  # How many operations back from a root its squares are looked for.

_ROUNDINGS = frozenset({"ceil", "floor", "rem", "round", "sign"})
_ORDERINGS = frozenset({"ge", "gt", "le", "lt"})

# Which operands of an equation hold the norm. `None` is for a loop in which any value may.
_Carried: TypeAlias = Sequence[bool] | None


def _apply(x: Operand, *, role: str) -> Operand:
    if role == "value":
        return x
    # Only a cotangent's zero means something. The tangent of the squares is always zero here.
    return jnp.where((x == 0) & (role == "cotangent"), x, jnp.full_like(x, jnp.nan))


def _differentiate(tangent: Operand, _: Operand, *, role: str) -> Operand:
    return _root_of_zero.bind(tangent, role="tangent" if role == "value" else role)


def _transpose(cotangent: Operand, _: Any, *, role: str) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None]
    return [_root_of_zero.bind(cotangent, role="cotangent" if role == "tangent" else "tangent")]


# A `custom_vjp` could say this too, but would rule out forward mode and so `jax.hessian`.
_root_of_zero = Primitive("treefreeze_root_of_zero")
_root_of_zero.def_impl(_apply)
_root_of_zero.def_abstract_eval(lambda aval, *, role: aval)
ad.defjvp(_root_of_zero, _differentiate)
ad.primitive_transposes[_root_of_zero] = _transpose
batching.defvectorized(_root_of_zero)
mlir.register_lowering(_root_of_zero, mlir.lower_fun(_apply, multiple_results=False))


def zero_norm_derivatives(probe: Probe, atom: Atom) -> Mask:
    """The elements of a value in a backward function that are a norm's derivative at zero."""
    factor = probe.maker(atom)
    if factor is None or factor.primitive.name not in ("div", "mul"):
        return None
    half, root = factor.invars[0], probe.maker(factor.invars[1])
    if root is None or probe.signs.number(half) != 0.5:
        return None
    # JAX writes it as `0.5 / sqrt(squares)` or `0.5 * squares**-0.5`.
    return _zero_norms(root, probe, 0.5 if factor.primitive.name == "div" else -0.5)


def product_at_zero_norm(
    operands: Operands, product: Operand, zero: Operand, subgradient: bool
) -> Operand:
    """Repair the `product` of a cotangent and a norm's derivative, where that norm is `zero`."""
    cotangent = jnp.where(zero, operands[0], jnp.zeros_like(product))
    if subgradient:  # This is zero and, like the norm, has no derivative.
        infinite = jnp.where(zero, operands[1], jnp.ones_like(product))
        return jnp.where(zero, cotangent / infinite, product)
    return jnp.where(zero, _root_of_zero.bind(cotangent, role="cotangent"), product)


def _zero_norms(eqn: JaxprEqn, probe: Probe, power: float = 0.5) -> Mask:
    """Where an equation takes this power of a sum of squares that is zero."""
    name, squares = eqn.primitive.name, eqn.invars[:1]
    exponent = probe.signs.number(eqn.invars[1]) if name == "pow" else {"sqrt": 0.5}.get(name)
    if exponent != power or is_complex(eqn.outvars[0]) or not probe.hazards.is_singular(eqn):
        return None
    wanted = probe.context.continuous is not None and probe.perturbed(squares)[0]
    return _second_order_zeros(probe, squares[0]) if wanted and probe.knows(squares[0]) else None


def norm_rule(eqn: JaxprEqn, probe: Probe) -> ListFunction | None:
    """A function to run in place of an equation that may be a norm of zero, or `None`."""
    if (mask := _zero_norms(eqn, probe)) is None:
        return None
    # Whatever goes into a plain sum of squares reaches the output only through its root.
    skipped = eqn.outvars if probe.signs.has(eqn.invars[0], Sign.SQUARES) else []
    if (mask := intersection(mask, _continuous(probe, eqn.outvars, skipped))) is None:
        return None
    zero, subgradient = dense(mask, eqn.outvars[0]), probe.context.subgradient

    def run(operands: Operands) -> Operands:
        squares, *exponent = operands
        one = jnp.ones_like(squares)
        (root,) = bind(eqn, [jnp.where(zero, one, squares), *exponent])
        if subgradient:  # This has derivative 0 and, like the norm, no second derivative.
            return [jnp.where(zero, jnp.where(zero, squares, one) ** 1.5, root)]
        return [jnp.where(zero, _root_of_zero.bind(squares, role="value"), root)]

    return run


def _second_order_zeros(probe: Probe, start: Atom) -> Mask:
    """The elements that are zero, and grow no faster than the square of a change in the inputs."""
    known: dict[Var, Mask] = {}

    def zero(atom: Atom) -> Mask:
        nonzero = probe.signs.has(atom, Sign.POSITIVE) or probe.signs.number(atom)
        return None if nonzero else probe[atom] == 0

    def vanishing(atom: Atom, depth: int) -> Mask:
        eqn = probe.maker(atom)
        if probe.signs.has(atom, Sign.SQUARES):
            return zero(atom)
        if not isinstance(atom, Var) or not probe.perturbed([atom])[0]:
            return constant_zero(probe, atom)
        if atom not in known and eqn is not None and depth < _DEPTH:
            known[atom] = None
            with contextlib.suppress(NoRule):
                mask = push(
                    eqn, eqn.outvars.index(atom), functools.partial(vanishing, depth=depth + 1)
                )
                known[atom] = (
                    None if mask is None else intersection(reshaped_for(mask, atom), zero(atom))
                )
        return known.get(atom)

    def push(eqn: JaxprEqn, result: int, before: Callable[[Atom], Mask]) -> Mask:
        name, atoms = eqn.primitive.name, eqn.invars
        if name == "mul":
            return union(intersection(*map(zero, atoms)), union(*map(before, atoms)))
        if name == "dot_general":
            both = intersection(*(by_lane(eqn, side, zero(atoms[side])) for side in (0, 1)))
            return union(both, union(*(by_lane(eqn, i, before(atoms[i])) for i in (0, 1))))
        if name == "square" or (name == "integer_pow" and eqn.params["y"] >= 2):
            return zero(atoms[0])
        if name == "pow":
            return intersection(zero(atoms[0]), probe[atoms[1]] >= 2)
        if name == "div":
            return intersection(before(atoms[0]), jnp.isfinite(probe[atoms[1]]))
        if name in primitives.ROUTING:
            return routed(eqn, probe, [before(x) if is_inexact(x) else None for x in atoms])[result]
        if name in primitives.LINEAR or name in ("abs", "max", "min"):
            return functools.reduce(intersection, map(before, atoms))
        return None

    return vanishing(start, 0)


def _continuous(probe: Probe, norms: Sequence[Var], skipped: Sequence[Var] = ()) -> Mask:
    """Whether no jump reaches the outputs, other than through the variables in `skipped`."""
    eqns = probe.ancestors(probe.jaxpr.outvars, lambda var: var not in skipped)
    return _all_continuous(probe, eqns, dependents(probe.jaxpr, norms))


def continuous_around(probe: Probe, body: JaxprEqn, *, own: bool = False) -> Mask:
    """Whether no jump reaches the outputs. Those inside `body` count only with `own`."""
    eqns = probe.ancestors(probe.jaxpr.outvars, lambda _: True)
    carriers = perturbed_variables(probe.jaxpr, filter(is_inexact, body.outvars))
    found = _all_continuous(probe, [eqn for eqn in eqns if eqn is not body], carriers)
    if own and found is not None and can_jump(body, choices=True):
        found = intersection(found, _is_continuous(body, probe, None))
    return intersection(found, _is_choice_continuous(body, probe, carriers))


def continuous_behind(probe: Probe, atoms: Sequence[Atom], cotangents: set[Var]) -> Mask:
    """Whether no jump lies behind `atoms`, within one step of a backward function."""
    eqns = probe.ancestors(atoms, lambda _: True)
    return _all_continuous(probe, [eqn for eqn in eqns if not sub_jaxprs(eqn)], cotangents)


def has_rounding(eqn: JaxprEqn) -> bool:
    """Whether there is a `sign` or a rounding of floats anywhere in an equation."""
    return any_nested([eqn], lambda e: e.primitive.name in _ROUNDINGS and is_inexact(e.outvars[0]))


def _all_continuous(probe: Probe, eqns: Sequence[JaxprEqn], carriers: set[Var]) -> Mask:
    """Whether none of `eqns` is at a jump. `carriers` are the variables that the norm goes into."""
    found = probe.context.continuous
    for eqn in eqns:
        if found is not None and _gives_floats(eqn):
            key = eqn, tuple(is_among(atom, carriers) for atom in eqn.invars)
            if key not in probe.continuity:
                inside = _is_continuous(eqn, probe, key[1]) if can_jump(eqn, choices=True) else ALL
                choice = _is_choice_continuous(eqn, probe, carriers)
                probe.continuity[key] = intersection(inside, choice)
            found = intersection(found, probe.continuity[key])
    return found


def _gives_floats(eqn: JaxprEqn) -> bool:
    return any(map(is_inexact, eqn.outvars))


def can_jump(eqn: JaxprEqn, *, choices: bool = False) -> bool:
    """Whether a float result may come from a rounding, or from a cast of integers or booleans.

    With `choices`, so may any that comes from a body which asks on what side a float lies.
    """

    def jumps(each: JaxprEqn) -> bool:
        if not _gives_floats(each):
            return choices and _takes_sides(each)
        is_cast = each.primitive.name == "convert_element_type" and not is_inexact(each.invars[0])
        return is_cast or each.primitive.name in _ROUNDINGS

    def bodies(each: JaxprEqn) -> list[ClosedJaxpr]:
        return sub_jaxprs(each) if choices or _gives_floats(each) else []

    return any_nested([eqn], jumps, bodies)


def _takes_sides(eqn: JaxprEqn) -> bool:
    """Whether it orders floats, or reads their bits, as `signbit` does."""
    return eqn.primitive.name in {*_ORDERINGS, "bitcast_convert_type"} and is_inexact(eqn.invars[0])


def _is_choice_continuous(eqn: JaxprEqn, probe: Probe, carriers: set[Var]) -> Mask:
    """Whether no predicate or index of an equation is about to switch to something different."""
    indices, cases = [x for x in eqn.invars if not is_inexact(x)], eqn.invars[1:]
    if eqn.primitive.name != "select_n":
        edges = [_edges(probe, atom) for atom in indices]
    elif any(is_among(atom, carriers) for atom in cases):
        # `where(x < 0, -r, r)` has no subgradient of 0. A test of `r` itself is alike on all sides.
        turns = probe.context.subgradient and not is_among(indices[0], carriers)
        edges = [_edges(probe, indices[0]) if turns else None]
    elif (edge := _edges(probe, indices[0])) is not None and all(map(probe.knows, cases)):
        pairs = itertools.combinations(probe.values(cases), 2)
        edges = [intersection(edge, jnp.isfinite(a - b) & (a != b)) for a, b in pairs]
    else:
        edges = []
    return complement(functools.reduce(union, map(_any, edges), None))


def _edges(probe: Probe, start: Atom) -> Mask:
    """The elements of a predicate or an index that differ on the two sides of the inputs."""
    if not probe.knows(start):
        return None
    found: dict[Var, Mask] = {}

    def is_open(var: Var) -> bool:
        return not is_inexact(var) and probe.independent(var) is not ALL

    for eqn in probe.ancestors([start], is_open):
        name, atoms, result = eqn.primitive.name, eqn.invars, eqn.outvars[0]
        masks = [found.get(atom) for atom in atoms if isinstance(atom, Var)]
        if _takes_sides(eqn):
            mask = _ties(eqn, probe)
        elif name == "convert_element_type" and is_inexact(atoms[0]):
            mask = jnp.real(probe[atoms[0]]) % 1 == 0
        elif name in ("broadcast_in_dim", "reshape") and masks and is_partial(masks[0]):
            (mask,) = bind(eqn, masks)
        else:
            aligned = name in primitives.ELEMENTWISE or name.startswith("shift")
            mask = functools.reduce(union, masks if aligned else map(_any, masks), None)
        mask = intersection(mask, complement(probe.independent(result)))
        found.update((var, reshaped_for(mask, var)) for var in eqn.outvars)
    return found.get(start) if isinstance(start, Var) else None


def _ties(eqn: JaxprEqn, probe: Probe) -> Mask:
    """Where an operand that `_takes_sides` is at the boundary, and could go to either side."""
    atoms, signs = eqn.invars, probe.signs
    if eqn.primitive.name not in _ORDERINGS:
        same = atom_shape(atoms[0]) == atom_shape(eqn.outvars[0])
        return probe[atoms[0]] == 0 if same and not signs.has(atoms[0], Sign.NONNEGATIVE) else None
    if any(
        signs.has(a, Sign.NONNEGATIVE) and signs.number(b) == 0 for a, b in (atoms, atoms[::-1])
    ):
        return None
    return (probe[atoms[0]] == probe[atoms[1]]) & jnp.isfinite(probe[atoms[0]])


def _any(mask: Mask) -> Mask:
    return jnp.any(mask) if is_partial(mask) else mask


def _is_continuous(eqn: JaxprEqn, probe: Probe, carried: _Carried = ()) -> Mask:
    """Whether an equation's results stay as they are under any small change of the inputs."""
    independent = functools.reduce(intersection, map(probe.independent, eqn.invars), ALL)
    if independent is ALL:
        return ALL
    try:
        return union(independent, _is_off_the_edge(eqn, probe, carried))
    except NoRule:
        return independent


def _is_off_the_edge(eqn: JaxprEqn, probe: Probe, carried: _Carried) -> Mask:
    """Whether an equation's operands are away from the values at which it jumps."""
    name, atoms = primitive_name(eqn), eqn.invars
    if name in primitives.COMPARISONS - {"is_finite"} and is_inexact(atoms[0]):
        return jnp.all(probe[atoms[0]] != probe[atoms[1]])
    if name in ("sign", "rem") and is_inexact(atoms[0]):
        return jnp.all(probe[eqn.outvars[0]] != 0)
    if name in _ROUNDINGS | {"convert_element_type"} and is_inexact(atoms[0]):
        return jnp.all(jnp.real(probe[atoms[0]]) % 1 != (0.5 if name == "round" else 0))
    if name in ("cond", "custom_jvp_call", "remat2"):
        atoms = atoms[1:] if name == "cond" else atoms
        known = probe.values(atoms), probe.perturbed(atoms), body_context(probe, atoms, ALL)
        no_jump = [_is_body_continuous(Probe(body, *known), carried) for body in sub_jaxprs(eqn)]
        return functools.reduce(intersection, no_jump)
    if name == "scan":
        return _is_continuous_at_every_step(eqn, probe, carried)
    if any(map(is_inexact, atoms)):
        # At a tie, `argmax` and the like take one branch, and so do the choices of a solver.
        return None if has_rounding(eqn) else ALL
    # Integers and booleans change only where the floats that they were made from cross an edge.
    makers = probe.ancestors(atoms, lambda var: not is_inexact(var))
    edges = [_is_continuous(each, probe) for each in makers if any(map(is_inexact, each.invars))]
    return functools.reduce(intersection, edges, ALL)


def _is_body_continuous(inner: Probe, carried: _Carried) -> Mask:
    """Whether no jump reaches the results of a body, whose inputs are the last operands."""
    jaxpr = inner.jaxpr
    if carried is None and inner.context.subgradient:
        everything = perturbed_variables(jaxpr, filter(is_inexact, jaxpr.invars))
        return _all_continuous(inner, inner.ancestors(jaxpr.outvars, lambda _: True), everything)
    inputs = zip(reversed(jaxpr.invars), reversed(carried or ()), strict=False)
    return _continuous(inner, [var for var, flag in inputs if flag])


def _is_continuous_at_every_step(eqn: JaxprEqn, probe: Probe, carried: _Carried) -> Mask:
    (body,), layout = sub_jaxprs(eqn), scan_layout(eqn)
    consts, start, xs = split_list(probe.values(eqn.invars), *layout)
    context = loop_context(eqn, probe, eqn.invars, body, range(layout[0], sum(layout)), ALL)

    def step(carry: Operands, x: Operands) -> Any:
        inner = Probe(body, [*consts, *carry, *x], [False] * len(eqn.invars), context)
        return inner.values(inner.jaxpr.outvars[: len(carry)]), _is_body_continuous(inner, carried)

    no_jump = jax.lax.scan(step, start, xs, eqn.params["length"], eqn.params["reverse"])[1]
    return no_jump.all() if is_partial(no_jump) else no_jump
