"""Choosing which early values to hold for each batch, and which to compute again in the step.

To hold all that the late part reads would copy a transposed weight for every batch, and keep a
layer's input beside its norm and its frozen products. So a value is computed again where that is
little work and saves bytes.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.atoms import atom_shape, aval_of
from treefreeze._jaxpr.walk import sub_jaxprs
from treefreeze._precompute.division import Division
from treefreeze._tree.leaves import size_of

# Give all of their operand, in another arrangement.
_VIEWS = primitives.IDENTITIES | primitives.RETYPINGS | {"reshape", "rev", "squeeze", "transpose"}
# Cost about as much as to read their result from memory.
_CHEAP = frozenset().union(
    primitives.ROUTING - primitives.REDUCTIONS,
    primitives.IN_PLACE - primitives.NONLINEAR,
    primitives.BITWISE,
    primitives.RANDOM,
    {"abs", "div", "integer_pow", "iota", "mul", "rem", "square"},
)
# Take one pass over their operand, as a norm's parts do. Each counts as this many cheap ones.
_PASSES, _COST_OF_A_PASS = primitives.NONLINEAR | primitives.REDUCTIONS, 4
# The longest chain of cheap operations to repeat. It is enough for a norm and a rotary embedding.
_MOST_COST = 24


def choose_held(division: Division, data: Collection[Var]) -> list[Var]:
    """The variables from which the border follows cheaply, given every input but `data`."""
    jaxpr = division.closed.jaxpr
    weights = {*jaxpr.constvars, *jaxpr.invars}.difference(data)
    held = _not_derivable(division, _smallest_sources(division, weights), weights, bool(data))
    made = (var for eqn in division.early for var in eqn.outvars)
    return [var for var in (*data, *made) if var in held]


def _smallest_sources(division: Division, weights: set[Var]) -> set[Var]:
    """The border, with each value that is made cheaply from fewer bytes replaced by those."""
    # For each such variable, its sources and the cost of the chain from them.
    found: dict[Var, tuple[frozenset[Var], int]] = dict.fromkeys(weights, (frozenset(), 0))

    def sources_of(var: Var) -> tuple[frozenset[Var], int]:
        return found.get(var, (frozenset({var}), 0))

    for eqn in (eqn for eqn in division.early if eqn.primitive.name in _CHEAP):
        own, is_view = list(map(sources_of, _operands(eqn))), eqn.primitive.name in _VIEWS
        sources = frozenset[Var]().union(*(sources for sources, _ in own))
        cost = max((cost for _, cost in own), default=0) + (not is_view)
        saving = _bytes(eqn.outvars) - _bytes(sources)
        if cost <= _MOST_COST and (saving > 0 or (saving == 0 and is_view)):
            found.update(dict.fromkeys(eqn.outvars, (sources, cost)))
    return {source for var in division.border for source in sources_of(var)[0]}


class _Derived(NamedTuple):
    """How a value follows from weights and held values.

    Attributes:
        cost: That of the longest chain to it.
        size: How many elements the largest of those held values has. 0 if there is none.
        weight_size: Likewise for those weights, if to hold as many for each batch would be a waste.
        is_product: Whether it comes after a product.
    """

    cost: int = 0
    size: int = 0
    weight_size: int = 0
    is_product: bool = False


def _not_derivable(
    division: Division, candidates: set[Var], weights: set[Var], has_batch: bool
) -> set[Var]:
    """The candidates, without those that follow from the others as the start of a layer does.

    That is by a norm, and then by one frozen product of an array that the late part multiplies too.
    """
    roots: dict[Var, Var] = {}
    for eqn in division.early:
        if eqn.primitive.name in _VIEWS and len(operands := _operands(eqn)) == 1:
            roots[eqn.outvars[0]] = roots.get(operands[0], operands[0])
    products = (e for e in division.late if _is_product(e) or sub_jaxprs(e))
    multiplied = {roots.get(var, var) for eqn in products for var in _operands(eqn)}
    small = max(map(_size, candidates), default=0) // 4
    held = candidates.intersection(division.closed.jaxpr.invars)
    found = {var: _Derived(weight_size=_size(var) * has_batch) for var in weights}
    found |= {var: _Derived(size=_size(var)) for var in held}

    def derive(eqn: JaxprEqn) -> _Derived | None:
        name, operands = eqn.primitive.name, _operands(eqn)
        if not all(var in found for var in operands):
            return None
        own = _Derived._make(map(max, zip(_Derived(), *map(found.get, operands), strict=True)))
        if name in _CHEAP:
            return own._replace(cost=own.cost + (name not in _VIEWS))
        if own.is_product:
            return None
        # A function of a weight is as large as that. A reduction of one is small, and so is held.
        most = max(own.size or own.weight_size * (name in primitives.NONLINEAR), small)
        if name in _PASSES and max(map(_size, operands), default=0) <= most:
            return own._replace(cost=own.cost + _COST_OF_A_PASS)
        inputs = [roots.get(var, var) for var in operands if found[var].size]
        is_shared = _is_product(eqn) and len(inputs) == 1 and inputs[0] in multiplied
        return own._replace(is_product=True) if is_shared else None

    for eqn in division.early:
        if (derived := derive(eqn)) and derived.cost <= _MOST_COST:
            found.update(dict.fromkeys(eqn.outvars, derived))
        else:
            held.update(new := candidates.intersection(eqn.outvars))
            found.update({var: _Derived(size=_size(var)) for var in new})
    return held


def _is_product(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in primitives.CONTRACTIONS


def _operands(eqn: JaxprEqn) -> list[Var]:
    return [atom for atom in eqn.invars if isinstance(atom, Var)]


def _size(var: Var) -> int:
    return size_of(atom_shape(var))


def _bytes(variables: Iterable[Var]) -> int:
    return sum(_size(var) * aval_of(var).dtype.itemsize for var in variables)
