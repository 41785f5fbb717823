"""Following each NaN and infinity, element by element, from the operation that made it.

No primitive needs a rule. To see where one cause's elements go, an equation is run again with the
other non-finite elements replaced by an ordinary number.
"""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from treefreeze._compat import ClosedJaxpr, primitive_name, scan_layout
from treefreeze._diagnose.eager import is_foreign, run_equation
from treefreeze._diagnose.running import (
    CALLS,
    ENDLESS,
    RUNTIME_ERRORS,
    compiled,
    compiled_equation,
    while_programs,
)
from treefreeze._diagnose.sites import Labelled, Site, holds_a_loop
from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.atoms import atom_shape, is_inexact
from treefreeze._jaxpr.source import Location, locate
from treefreeze._jaxpr.walk import (
    Nesting,
    all_jaxprs,
    any_nested,
    evaluate,
    has_side_effects,
    nested,
    split_list,
    sub_jaxprs,
)
from treefreeze._tree.leaves import on_host
from treefreeze._types import Operand, Operands

_MOVES = primitives.ROUTING | {"convert_element_type", "stop_gradient"}
# An infinite operand is no fault in these: that is how attention is masked.
_TAKES_INFINITY = primitives.LINEAR | primitives.EXTREMA | {"reduce_max", "reduce_min"}
_FINITE, _INFINITE, _NAN = range(3)

# The first steps of each `while` are taken one by one, so that a short one is compiled only once.
_FIRST_STEPS = 200
# An innermost loop is compiled once this many of its equations have run, which takes as long.
_UNCOMPILED_WORK = 2_000
# After this many equations inside loops, steps are told apart only by the causes in each array.
# After ten times as many, loops are no longer entered.
_CAREFUL_WORK = 10_000
_MOST_STEPS = 100_000
# How far a loop that does not end is followed, to find the NaN that keeps it going.
_ENDLESS_STEPS = 1_000


@dataclasses.dataclass(frozen=True)
class Cause:
    """The origin of some non-finite elements.

    Attributes:
        site: The operation that made them or, if they were given, the first to compute with them.
        given: Whether they came in with an argument or a constant.
        has_origin: False while given elements have only been moved about.
        derived: The equation of the derivative in which it happened.
    """

    site: Site | None
    given: bool = False
    has_origin: bool = True
    derived: Nesting = dataclasses.field(default=(), compare=False)


class Tracked(NamedTuple):
    """A value, and for each cause a mask of the non-finite elements that it accounts for."""

    value: Any
    causes: dict[Cause, Any]


def nonfinite_kinds(value: Operand) -> np.ndarray:
    """0 for each finite element, 1 for an infinite one and 2 for a NaN."""
    aval = jax.typeof(value)
    if not (isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)):
        return np.zeros(getattr(aval, "shape", ()), np.int8)
    array = on_host(value)
    return np.asarray((~np.isfinite(array)).astype(np.int8) + np.isnan(array))


def track(value: Any) -> Tracked:
    """A value as `Tracked`. If it was a plain array, its non-finite elements count as given."""
    if isinstance(value, Tracked):
        return value
    return _tracked(
        value, {Cause(None, given=True, has_origin=False): nonfinite_kinds(value) != _FINITE}
    )


def attribute(
    path: Nesting, operands: Sequence[Tracked], results: Sequence[Operand], site: Site | None
) -> list[Tracked]:
    """Find the cause of each non-finite result element, by running the equation again."""
    eqn = path[-1]

    def rerun(kept: Cause | None, stand_in: float) -> list[np.ndarray]:
        values = [_only(kept, x, stand_in) for x in operands]
        return list(map(nonfinite_kinds, run_equation(eqn, values)))

    causes = dict.fromkeys(cause for operand in operands for cause in operand.causes)
    actual = baseline = list(map(nonfinite_kinds, results))
    if causes:  # No one stand-in is in the domain of both `atanh` and `acosh`.
        baseline = list(map(np.minimum, rerun(None, 0.5), rerun(None, 2.0)))
    alone = {cause: rerun(cause, 0.5) if len(causes) > 1 else actual for cause in causes}

    tracked = []
    for i, result in enumerate(results):
        bad = actual[i] != _FINITE
        own = bad & (baseline[i] != _FINITE)
        masks = {cause: bad & (each[i] > baseline[i]) for cause, each in alone.items()}
        # Some elements take two causes together, as does the maximum of -inf and -inf.
        joint = bad & ~functools.reduce(np.logical_or, masks.values(), own)
        found: dict[Cause, Any] = {Cause(site, derived=path): own}
        for cause, mask in masks.items():
            if not cause.has_origin:
                cause = Cause(site, True, _computes_with(eqn, actual[i][mask | joint]), path)
            found[cause] = found.get(cause, False) | mask | joint
        tracked.append(_tracked(result, found))
    return tracked


def attribute_whole(
    path: Nesting, operands: Sequence[Tracked], results: Sequence[Any], site: Site | None
) -> list[Tracked]:
    """For an equation that cannot be run again: blame its operands' causes, or else itself."""
    causes = [cause for operand in operands for cause in operand.causes]
    causes = [cause for cause in causes if cause.has_origin]
    given = any(operand.causes for operand in operands)
    causes = causes or [Cause(site, given, derived=path)]
    return [_tracked(x, dict.fromkeys(causes, nonfinite_kinds(x) != _FINITE)) for x in results]


def with_causes_of(value: Operand, earlier: Tracked) -> Tracked:
    """A value, with the causes found at an earlier step of its loop, fitted to its own NaNs."""
    if not earlier.causes:
        return Tracked(value, {})
    bad = nonfinite_kinds(value) != _FINITE
    new = bad & ~functools.reduce(np.logical_or, earlier.causes.values())
    return _tracked(value, {cause: mask & bad | new for cause, mask in earlier.causes.items()})


def _tracked(value: Operand, masks: dict[Cause, Any]) -> Tracked:
    return Tracked(value, {cause: np.asarray(mask) for cause, mask in masks.items() if mask.any()})


def _only(kept: Cause | None, operand: Tracked, stand_in: float) -> Any:
    """The operand, with no non-finite elements but those of one cause."""
    if not operand.causes:
        return operand.value
    others = functools.reduce(np.logical_or, operand.causes.values())
    if kept in operand.causes:
        others = others & ~operand.causes[kept]
    value = np.array(on_host(operand.value), jax.typeof(operand.value).dtype)
    value[others] = stand_in
    return value


def _computes_with(eqn: JaxprEqn, found: np.ndarray) -> bool:
    name = primitive_name(eqn)
    return name not in _MOVES and (name not in _TAKES_INFINITY or bool(np.any(found == _NAN)))


@dataclasses.dataclass(frozen=True)
class Stop:
    """A place where the program raised an error or, with no `error`, a loop too long to follow."""

    location: Location
    error: str | None = None


def blame(
    labels: Labelled, derivative: ClosedJaxpr, args: Sequence[Operand]
) -> tuple[list[Tracked], list[Stop]]:
    """Run a derivative of a labelled jaxpr, and find the cause of each non-finite output."""
    tracker = _Tracker(labels)
    return tracker.run(derivative, args, ()), list(tracker.stops)


class _CheckFailedError(Exception):
    """The callback of a run-time check has raised."""


class _TooLongError(Exception):
    """A loop has taken more work to follow than is allowed."""


class _Tracker:
    def __init__(self, labels: Labelled) -> None:
        self.stops: dict[Stop, None] = {}
        self._labels = labels
        self._compiled = functools.cache(functools.partial(compiled, in_a_loop=True))
        self._compiled_equation = functools.cache(compiled_equation)
        self._while_programs = functools.cache(while_programs)
        self._definition = functools.cache(_definition)
        self._known: dict[Any, list[Tracked]] = {}
        self._ended_early: dict[Site | None, Site] = {}
        self._endless: set[Nesting] = set()
        self._work = self._steps = 0
        self._uncompiled: collections.Counter[ClosedJaxpr] = collections.Counter()
        self._long: set[JaxprEqn] = set()

    def run(self, closed: ClosedJaxpr, args: Sequence[Any], outer: Nesting) -> list[Tracked]:
        def step(eqn: JaxprEqn, operands: list[Any]) -> list[Tracked]:
            return self._step((*outer, eqn), list(map(track, operands)))

        if any(primitive_name(eqn) in ("scan", "while") for eqn in outer):
            self._work += len(closed.jaxpr.eqns)
        return list(map(track, evaluate(closed, args, step)))

    def _step(self, path: Nesting, operands: list[Tracked]) -> list[Tracked]:
        eqn, name = path[-1], primitive_name(path[-1])
        if name in CALLS:
            return self.run(sub_jaxprs(eqn)[0], operands, path)
        if name == "cond":
            return self._cond(path, operands)
        if is_foreign(eqn) and not has_side_effects(eqn) and (definition := self._definition(eqn)):
            return self.run(definition, operands, path)
        if name == "while" and eqn not in self._long and not has_side_effects(eqn):
            try:
                return self._while(path, operands, is_short=True)
            except _TooLongError:
                self._long.add(eqn)
        results = self._try(path, operands)
        if results is not None and not any(nonfinite_kinds(result).any() for result in results):
            return [Tracked(result, {}) for result in results]

        site = self._labels.site_of(path)
        site = self._ended_early.get(site, site)
        if results is not None and has_side_effects(eqn):  # It must not run again.
            return attribute_whole(path, [], results, site)
        if name == "while" or (name == "scan" and eqn.params["length"]):
            try:
                return (self._while if name == "while" else self._scan)(path, operands)
            except _TooLongError:
                self.stops[Stop(_locate(site, path))] = None
        elif definition := self._definition(eqn):
            return self.run(definition, operands, path)
        elif results is not None and not holds_a_loop(eqn) and "callback" not in name:
            return attribute(path, operands, results, site)
        return attribute_whole(path, operands, results or list(map(_unknown, eqn.outvars)), site)

    def _try(self, path: Nesting, operands: list[Tracked]) -> Operands | None:
        """An equation's results, or `None` if it raises or might never end."""
        eqn, values = path[-1], [operand.value for operand in operands]
        try:
            if not holds_a_loop(eqn):
                return run_equation(eqn, values)
            return None if self._endless else self._compiled_equation(eqn)(values)
        except RUNTIME_ERRORS as error:
            inside = (inner for body in all_jaxprs(eqn) for inner in body.eqns)
            if ENDLESS in str(error) and not any(map(holds_a_loop, inside)):
                self._endless.add(path)
            elif primitive_name(eqn) in ("scan", "while") or self._definition(eqn):
                return None
            self.stops[Stop(_locate(self._labels.site_of(path), path), _gist(error))] = None
            if "callback" in primitive_name(eqn) and _is_check(path):
                raise _CheckFailedError from error
            return None

    def _cond(self, path: Nesting, operands: list[Tracked]) -> list[Tracked]:
        branches, taken = sub_jaxprs(path[-1]), int(operands[0].value)
        try:
            return self.run(branches[taken], operands[1:], path)
        except _CheckFailedError:  # Go on as if it had passed, to find what made it fail.
            return self.run(branches[0], operands[1:], path)

    def _scan(self, path: Nesting, operands: list[Tracked]) -> list[Tracked]:
        eqn = path[-1]
        (body,) = sub_jaxprs(eqn)
        consts, carry, xs = split_list(operands, *scan_layout(eqn))
        order, steps = -1 if eqn.params["reverse"] else 1, []
        step = self._stepper(path, body, consts)
        for i in range(eqn.params["length"])[::order]:
            carry, ys = split_list(step([*carry, *(_item(x, i) for x in xs)]), len(carry))
            steps.append(ys)
        return [*carry, *map(_stack, zip(*steps[::order], strict=True))]

    def _while(
        self, path: Nesting, operands: list[Tracked], is_short: bool = False
    ) -> list[Tracked]:
        test, body, count = self._while_programs(path[-1])
        consts, carry = split_list(operands, count)
        step = self._stepper(path, body, consts)
        goes_on = self._stepper(path, test, consts)
        for i in range(_ENDLESS_STEPS) if path in self._endless else itertools.count():
            if not goes_on(carry)[0].value:
                break
            if is_short and i == _FIRST_STEPS:
                raise _TooLongError
            carry = step(carry)
        # A NaN that ends a solver's loop early is to blame for what the solver then makes of that.
        solver = self._labels.site_of(path)
        read = {id(atom) for eqn in test.jaxpr.eqns for atom in eqn.invars}
        for var, each in zip(test.jaxpr.invars[count:], carry, strict=True):
            for cause in each.causes if id(var) in read and solver and solver.is_custom else ():
                if cause.has_origin and cause.site and cause.site != solver:
                    self._ended_early[solver] = cause.site
        return carry

    def _stepper(
        self, path: Nesting, body: ClosedJaxpr, consts: list[Tracked]
    ) -> Callable[[list[Tracked]], list[Tracked]]:
        """A loop's body as a function. It follows a step in detail unless it has seen its like."""
        constant = path, body, tuple(map(_fingerprint, consts))
        is_innermost = not any(holds_a_loop(eqn, ("scan", "while")) for eqn in body.eqns)
        size = 1 + sum(1 for _ in nested(body.eqns))

        def step(varying: list[Tracked]) -> list[Tracked]:
            self._steps += 1
            if self._steps > _MOST_STEPS or self._work > 10 * _CAREFUL_WORK:
                raise _TooLongError
            self._uncompiled[body] += size
            is_early = is_innermost and self._uncompiled[body] < _UNCOMPILED_WORK
            values = None if is_early else self._values(body, [*consts, *varying])
            if values is None:
                return self.run(body, [*consts, *varying], path)
            found = list(map(nonfinite_kinds, values))
            if not any(kinds.any() for kinds in found):
                return [Tracked(value, {}) for value in values]
            rough = (
                constant,
                *(frozenset(x.causes) for x in varying),
                *(k.max(initial=0) for k in found),
            )
            exact = rough, *map(_fingerprint, varying), *(hash(k.tobytes()) for k in found)
            key = rough if self._work > _CAREFUL_WORK else exact
            if key not in self._known:
                self._known[rough] = self._known[exact] = self.run(body, [*consts, *varying], path)
            return list(map(with_causes_of, values, self._known[key]))

        return step

    def _values(self, closed: ClosedJaxpr, args: list[Tracked]) -> Operands | None:
        """A program's results, from compiled code, or `None` if it raises or might never end."""
        if self._endless and any(map(holds_a_loop, closed.jaxpr.eqns)):
            return None
        try:
            return self._compiled(closed)([arg.value for arg in args])
        except RUNTIME_ERRORS:
            return None


def _definition(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The program of a primitive that is defined by simpler ones, as Lineax's solve is."""
    if type(eqn.primitive.impl) is functools.partial:  # It is handed to the compiler as it is.
        return None
    try:
        run = functools.partial(eqn.primitive.impl, **eqn.params)
        closed = jax.make_jaxpr(run)(*(atom.aval for atom in eqn.invars))
    except Exception:  # Nothing says that a primitive's `impl` can be traced.
        return None
    fits = list(map(atom_shape, closed.jaxpr.outvars)) == list(map(atom_shape, eqn.outvars))
    recurs = any_nested(closed.eqns, lambda inner: inner.primitive == eqn.primitive)
    return closed if fits and not recurs else None


def _is_check(path: Nesting) -> bool:
    """Whether an equation is in the second branch of the innermost `cond`, as `error_if`'s is."""
    for outer, inner in zip(path[-2::-1], path[::-1], strict=False):
        if primitive_name(outer) == "cond":
            return inner not in sub_jaxprs(outer)[0].eqns
        if primitive_name(outer) not in CALLS:
            break
    return False


def _gist(error: Exception) -> str:
    """The first sentences of what a callback raised, without the tracebacks around it."""
    message = re.split(r"^[\w.]*(?:Error|Exception): ", str(error), flags=re.MULTILINE)[-1]
    return " ".join(message.strip().split("\n\n")[0].split())


def _locate(site: Site | None, path: Nesting) -> Location:
    return site.locate() if site else locate(path)


def _unknown(var: Any) -> Any:
    return jnp.full(var.aval.shape, np.nan if is_inexact(var) else 0, var.aval.dtype)


def _item(sequence: Tracked, i: int) -> Tracked:
    causes = {cause: mask[i] for cause, mask in sequence.causes.items() if mask[i].any()}
    return Tracked(jax.lax.dynamic_index_in_dim(sequence.value, i, keepdims=False), causes)


def _stack(items: Sequence[Tracked]) -> Tracked:
    clean = np.zeros(np.shape(items[0].value), bool)
    causes = dict.fromkeys(cause for item in items for cause in item.causes)
    masks = {cause: np.stack([item.causes.get(cause, clean) for item in items]) for cause in causes}
    values = [item.value for item in items]
    # JAX would compile a program with one argument for each step.
    is_key = jnp.issubdtype(values[0].dtype, jax.dtypes.extended)
    return Tracked(jnp.stack(values) if is_key else jnp.asarray(np.stack(values)), masks)


def _fingerprint(tracked: Tracked) -> Hashable:
    return frozenset((cause, hash(mask.tobytes())) for cause, mask in tracked.causes.items())
