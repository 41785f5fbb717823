"""The interpreter that runs a jaxpr on values that feel the noise on its roundings."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import dtypes, lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from treefreeze._compat import ClosedJaxpr, primitive_name
from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.atoms import atom_shape, aval_of, is_inexact
from treefreeze._jaxpr.source import blame
from treefreeze._jaxpr.walk import (
    any_nested,
    bind,
    evaluate,
    has_side_effects,
    source_of,
    sub_jaxprs,
)
from treefreeze._soften import averages
from treefreeze._soften.draws import UNIFORM, Draw, Noise, Source
from treefreeze._soften.values import (
    Cache,
    Perturbed,
    Rounded,
    Steps,
    Value,
    Values,
    adds_draws,
    are_few,
    are_shared,
    as_float,
    deferred,
    draws_of,
    is_float,
    is_perturbed,
    unwrapped,
)
from treefreeze._types import Operand, Operands

# A rule takes the softener, the equation and its operands. It gives the results, or declines.
_RULES: dict[str, Callable[..., Values | None]] = {}

_ELEMENTWISE = primitives.IN_PLACE | primitives.BITWISE | {"sharding_constraint"}
REARRANGEMENTS = primitives.REARRANGEMENTS - {"cumsum", "reduce_sum"} | {"pad", "slice"}
_AVERAGING = {*primitives.CONTRACTIONS, *primitives.INDEXING, "reduce_sum"}
_AVERAGING -= {"pad", "select_n", "slice"}
# More draws than this are not kept apart in a value that is due to be averaged.
MOST_WHEN_DUE = 4


def softens(*names: str) -> Callable[[Callable[..., Values | None]], Callable[..., Values | None]]:
    """Register the rule for some primitives."""

    def register(rule: Callable[..., Values | None]) -> Callable[..., Values | None]:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@dataclasses.dataclass
class Findings:
    """What one call of `soften` has met so far.

    Attributes:
        rounded: How many elements were rounded, which is the number of the next.
        overwritten: How many times an array was overwritten at a rounded index.
        hard: A message for each operation that stays hard.
    """

    rounded: int = 0
    overwritten: int = 0
    hard: dict[str, None] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Softener:
    """Runs jaxprs within one trace.

    Attributes:
        noise: What is added to each rounding.
        threshold: The scale of the sigmoid for a comparison, or `None`.
        findings: Shared with the softeners of inner traces.
        path: The current equation, after those that enclose it.
        in_jax: Whether that is in a function of JAX's own.
        cache: It holds tracers, so an inner trace needs its own.
    """

    noise: Noise
    threshold: Any
    findings: Findings = dataclasses.field(default_factory=Findings)
    path: tuple[JaxprEqn, ...] = ()
    in_jax: bool = False
    cache: Cache = dataclasses.field(default_factory=dict)

    def inner(self) -> "Softener":
        return dataclasses.replace(self, cache={})

    def run(self, closed: ClosedJaxpr, args: Sequence[Value]) -> Values:
        def step(eqn: JaxprEqn, operands: Values) -> Sequence[Value]:
            if not any(isinstance(x, Perturbed | Rounded) for x in operands):
                return bind(eqn, operands)
            with source_of(eqn):
                return dataclasses.replace(self, path=(*self.path, eqn))._step(eqn, operands)

        return evaluate(closed, args, step)

    def _step(self, eqn: JaxprEqn, operands: Values) -> Values:
        def results_for(operands: Values) -> Values:
            rule = _RULES.get(primitive_name(eqn))
            results = rule(self, eqn, *operands) if rule else None
            return self.apply(eqn, operands) if results is None else results

        name, exact = eqn.primitive.name, [getattr(x, "unaveraged", None) or x for x in operands]
        if all(map(operator.is_, exact, operands)) or name in primitives.PLAIN_CALLS:
            return results_for(operands)
        if not ((name in REARRANGEMENTS or _is_elementwise(eqn)) and are_few(exact)):
            return results_for(operands)
        # A guard, as in `where(i >= 0, table[i], 0)`, must meet the read at the same neighbour.
        if name in _ELEMENTWISE and any(map(draws_of, operands)) and not adds_draws(exact):
            return self.apply(eqn, exact, is_due=True)
        results = results_for(operands)
        if not all(isinstance(x, Perturbed) for x in results):
            return results
        return [
            dataclasses.replace(x, unaveraged=y)
            if isinstance(x, Perturbed) and isinstance(y, Rounded)
            else x
            for x, y in zip(results, results_for(exact), strict=True)
        ]

    def apply(self, eqn: JaxprEqn, operands: Sequence[Value], *, is_due: bool = False) -> Values:
        """Apply any operation: to each neighbour if that is possible, and else to their mean."""
        rounded = [x for x in operands if isinstance(x, Rounded)]
        is_elementwise = _is_elementwise(eqn)
        if rounded and is_repeatable(eqn) and (is_elementwise or are_shared(operands)):
            return self.defer(eqn, operands, is_due=is_due, is_linear=_is_linear(eqn, operands))
        if not all(map(is_float, rounded)) and eqn.outvars:
            self.report("gets a rounded integer hard")
        results = bind(eqn, list(map(self.array, operands)))
        is_reached = any(map(is_perturbed, operands)) or any(map(is_float, rounded))
        if eqn.primitive.name in primitives.BARRIERS or not is_reached:
            return list(results)
        mask = union_of_masks(operands) if is_elementwise else None
        pairs = zip(results, eqn.outvars, strict=True)
        return [Perturbed(x, mask) if is_inexact(var) else x for x, var in pairs]

    def defer(
        self,
        eqn: JaxprEqn,
        operands: Sequence[Value],
        draws: Sequence[Any] = (),
        fun: Callable[..., Operands] | None = None,
        **flags: bool,
    ) -> Values:
        """The results of an equation, or of `fun` in its place, for each neighbour.

        `draws` has those of `deferred` for each result, if they are not the operands' own.
        """

        def result(i: int, *arrays: Operand) -> Operand:
            return (fun(*arrays) if fun else bind(eqn, arrays))[i]

        return [
            self.settle(deferred(functools.partial(result, i), operands, var.aval, own, **flags))
            for i, (var, own) in enumerate(itertools.zip_longest(eqn.outvars, draws))
        ]

    def defer_call(self, eqn: JaxprEqn, operands: Sequence[Value]) -> Values:
        """`defer` for a whole loop or branch. What it would have averaged is averaged after it."""
        is_due = any_nested([eqn], lambda x: x.primitive.name in _AVERAGING)
        return self.defer(eqn, operands, is_due=is_due)

    def settle(self, value: Rounded) -> Value:
        """A new value, computed now if it feels no noise, and averaged if that is due."""
        if not value.draws:
            array = value.at((), self.cache)
            return Perturbed(array) if value.is_perturbed else array
        if jnp.issubdtype(value.dtype, dtypes.prng_key):
            self.report("makes a random key, which stays hard")
            return self.hard(value)
        if value.is_due and is_float(value):
            return Perturbed(self.mean(value), unaveraged=dataclasses.replace(value, is_due=False))
        if value.is_due and len(value.draws) > MOST_WHEN_DUE:
            return self.with_mean(self.mean(value), value.dtype)
        return value

    def mean(self, value: Value) -> Operand:
        """Any value, as floats."""
        if not isinstance(value, Rounded):
            return as_float(unwrapped(value))
        return self.averaging(averages.mean, value)

    def averaging(self, fun: Callable[..., Array], *args: Any) -> Array:
        """Call a function of `averages`, which takes the cache last."""
        try:
            return fun(*args, self.cache)
        except averages.TooManyCombinations as error:
            where = blame(self.path, "must be averaged") if self.path else "it averages its result"
            raise ValueError(
                f"In soften, {where}, but {error}.\n  Put such numbers in one array and add them "
                "with jnp.sum, which averages each alone. Or use a smaller `width`, or keep some "
                "hard with `frozen` or jax.lax.stop_gradient."
            ) from None

    def hard(self, value: Value) -> Operand:
        """A value with its roundings made as the original function makes them."""
        return value.at(None, self.cache) if isinstance(value, Rounded) else unwrapped(value)

    def array(self, value: Value) -> Operand:
        """A value in its own dtype: the mean of floats, and else hard."""
        return self.mean(value) if draws_of(value) and is_float(value) else self.hard(value)

    def draw(self, noise: Noise, offsets: Operand) -> Draw | None:
        """The draw of a new rounding."""
        first, self.findings.rounded = self.findings.rounded, self.findings.rounded + offsets.size
        ids = np.arange(first, first + offsets.size, dtype=np.int32).reshape(offsets.shape)
        return Draw.of(noise, ids, [Source(first, offsets)])

    def with_mean(self, mean: Operand, dtype: Any, hard: Operand | None = None) -> Value:
        """A value of `dtype` that has this mean. An integer is one of the two that are nearest."""
        if jnp.issubdtype(dtype, jnp.inexact):
            return Perturbed(mean)
        fixed = lax.stop_gradient(mean)
        lower = jnp.zeros_like(fixed) if dtype == np.bool_ else jnp.floor(fixed)

        def at(steps: Steps) -> Operand:
            if steps is None:
                return jnp.round(fixed).astype(dtype) if hard is None else hard
            return (lower + steps[0]).astype(dtype)

        draw = self.draw(UNIFORM, mean - lower)
        return Rounded(mean.shape, dtype, (draw,), at, is_due=True) if draw else at(None)

    def report(self, why: str) -> None:
        self.findings.hard[blame(self.path, why)] = None


def is_repeatable(eqn: JaxprEqn) -> bool:
    """Whether it may run for each neighbour. A callback may raise, as in `equinox.error_if`."""
    return not any_nested([eqn], lambda x: has_side_effects(x) or "callback" in x.primitive.name)


def union_of_masks(values: Sequence[Value]) -> np.ndarray | None:
    """The elements of an elementwise function of these values that are perturbed, if not all."""
    masks: Any = [getattr(x, "mask", None) for x in values if isinstance(x, Perturbed | Rounded)]
    return None if any(mask is None for mask in masks) else functools.reduce(np.logical_or, masks)


def _is_elementwise(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name in _ELEMENTWISE:
        return True
    calls = primitives.PLAIN_CALLS | primitives.CUSTOM_CALLS
    shapes = {*map(atom_shape, eqn.invars), ()} | {*map(atom_shape, eqn.outvars)}
    return (
        eqn.primitive.name in calls
        and len(shapes) <= 2
        and all(
            _is_elementwise(x) or not any(map(atom_shape, x.invars))
            for x in sub_jaxprs(eqn)[0].eqns
        )
    )


def _is_linear(eqn: JaxprEqn, operands: Sequence[Value]) -> bool:
    name, dtype = eqn.primitive.name, aval_of(eqn.outvars[0]).dtype if eqn.outvars else None
    is_rounded = [isinstance(x, Rounded) for x in operands]
    if dtype is not None and jnp.issubdtype(dtype, jnp.inexact):
        if name == "convert_element_type" or (name == "div" and not is_rounded[1]):
            return True
    elif dtype not in (np.int32, np.int64):  # Others wrap around in ordinary use.
        return False
    return name in ("add", "add_any", "neg", "sub") or (name == "mul" and not all(is_rounded))
