"""Everything that is wrong with the gradient of a program."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jaxtyping import ArrayLike

from treefreeze._compat import ClosedJaxpr
from treefreeze._diagnose.blame import Cause, Stop, Tracked, blame, nonfinite_kinds
from treefreeze._diagnose.progress import Announce
from treefreeze._diagnose.routes import OPEN, Routes, routes_to_output
from treefreeze._diagnose.running import RUNTIME_ERRORS, compiled, errors_silenced
from treefreeze._diagnose.sites import Barrier, Labelled, Site, rounds
from treefreeze._jaxpr.primitives import COMPARISONS
from treefreeze._jaxpr.source import Location
from treefreeze._jaxpr.walk import all_jaxprs, any_nested, evaluate, silence_jaxpr
from treefreeze._nan_safe.nan_safe import run_repaired
from treefreeze._tree.leaves import on_host
from treefreeze._types import Operand, Operands

_ROOTS = ("sqrt", "pow")

# Far steps see the function's curvature, and near ones its rounding. Some between see neither.
_STEP_SIZES = 4.0 ** -np.arange(2, 11)


@dataclasses.dataclass(frozen=True)
class Fault:
    """One thing that is wrong with the gradient of one input.

    Attributes:
        kind: "nonfinite", "blocked" or "unused"; or "rounded", if it is blocked only in part.
        operation: The operation to blame.
        location: Where that is.
        given: Whether the operation was handed its NaN or infinity, rather than making it.
        repairable: Whether repairing the derivatives removes the fault.
        wrong_gradient: Whether repairing gives a finite gradient that nearby points contradict.
        kink: Whether repairing removes the fault only if it takes subgradients.
        in_solver: Whether the operation is in a function that a solver calls.
        barrier: How the operation stops the derivative, if it does.
    """

    kind: str
    operation: str | None = None
    location: Location = dataclasses.field(default_factory=Location)
    given: bool = False
    repairable: bool = False
    wrong_gradient: bool = False
    kink: bool = False
    in_solver: bool = False
    barrier: Barrier | None = None


class Examination(NamedTuple):
    """A program's value, each input's faults, whether its gradient is all zero, and any stops."""

    value: Any
    faults: list[list[Fault]]
    is_zero: bool
    stops: list[Stop]


@errors_silenced()
def examine(closed: ClosedJaxpr, args: Operands, announce: Announce) -> Examination:
    """Find the faults in the gradient of a scalar program, with respect to each of its inputs."""
    announce("compiling the gradient")
    closed = silence_jaxpr(closed)
    labels = Labelled(closed)
    plain = _Gradient(labels, evaluate, args)
    faults: list[list[Fault]] = [[] for _ in args]
    if not plain.ran:
        announce("following an error")
    if not plain.is_finite:
        faults = _nonfinite(plain, announce)
    elif labels.has_repairs and plain.ran:
        announce("checking what nan_safe repairs")
        bare = _Gradient(Labelled(closed, repairs=False), evaluate, args)
        wrong = _wrong_gradients(bare, plain)
        faults = [[_fault(cause, wrong_gradient=True) for cause in causes] for causes in wrong]

    # Only a gradient that is zero can have been stopped on every route.
    zero = [not on_host(gradient).any() for gradient in plain.gradients]
    for i, routes in enumerate(routes_to_output(closed) if any(zero) or rounds(closed) else ()):
        if OPEN in routes:
            faults[i] += _barriers("rounded", routes - {OPEN})
        elif zero[i]:
            faults[i] += _barriers("blocked", routes) or [Fault("unused")]
    stops = [] if plain.ran and plain.is_finite else plain.blamed[1]
    return Examination(plain.results[0], faults, plain.ran and all(zero), stops)


def _barriers(kind: str, routes: Routes) -> list[Fault]:
    """One fault for each line and remedy, though a line such as `histogram` has many barriers."""
    faults: dict[Hashable, list[Fault]] = {}
    for *before, site in routes:
        counts = site.barrier != "other" and any(x.barrier == "trip count" for x in before)
        place, barrier = site.locate(), "trip count" if counts else site.barrier
        key = place.file, place.line, site.operation if barrier == "other" else site.barrier
        faults.setdefault(key, []).append(Fault(kind, site.operation, place, barrier=barrier))

    def rank(fault: Fault) -> tuple[bool, bool, str]:
        return fault.barrier == "trip count", fault.operation in COMPARISONS, repr(fault)

    return [min(alike, key=rank) for alike in faults.values()]


class _Gradient:
    """A labelled jaxpr's value and gradients. It is followed step by step only if they are bad."""

    def __init__(self, labels: Labelled, run: Callable[..., Any], args: Operands) -> None:
        derive = jax.value_and_grad(lambda args: run(labels.program, args)[0])
        self.program, self.args, self._labels = jax.make_jaxpr(derive)(args), args, labels
        self.compiled = compiled(self.program)
        try:
            self.results, self.ran = self.compiled(args), True
        except RUNTIME_ERRORS as error:
            self._error, self.ran = error, False

    def repaired(self, *, subgradient: bool) -> "_Gradient":
        run = functools.partial(run_repaired, outputs=1, subgradient=subgradient)
        return _Gradient(self._labels, run, self.args)

    @functools.cached_property
    def results(self) -> list[Any]:
        """The value and gradients. If the compiled code raised, those past the failed checks."""
        tracked, stops = self.blamed
        if not stops:
            raise self._error
        return [each.value for each in tracked]

    @property
    def gradients(self) -> Operands:
        return self.results[1:]

    @functools.cached_property
    def bad(self) -> list[np.ndarray]:
        return [np.asarray(nonfinite_kinds(gradient) > 0) for gradient in self.gradients]

    @property
    def is_finite(self) -> bool:
        return not any(mask.any() for mask in self.bad)

    @functools.cached_property
    def blamed(self) -> tuple[list[Tracked], list[Stop]]:
        return blame(self._labels, self.program, self.args)

    def causes(self) -> list[dict[Cause, np.ndarray]]:
        """For each input, the causes of its non-finite gradient elements, with masks."""
        if self.is_finite:
            return [{} for _ in self.args]
        # Compiled code rounds in its own way, which may be all that makes a NaN.
        return [
            each.causes or ({Cause(None): bad} if bad.any() else {})
            for each, bad in zip(self.blamed[0][1:], self.bad, strict=True)
        ]


class _Repair(NamedTuple):
    """For one input, the sites that `nan_safe` mends, and those where its gradient is wrong."""

    mended: set[Site | None]
    wrong: set[Site | None]


def _nonfinite(plain: _Gradient, announce: Announce) -> list[list[Fault]]:
    announce("following the NaN")
    before = plain.causes()
    # A site whose NaN reaches the value is not discarded, so there is no use in trying a repair.
    value = plain.blamed[0][0]
    fatal = _sites(value.causes) if np.isnan(on_host(value.value)) else set()
    left = [_sites(causes) - fatal for causes in before]
    exact = at_kinks = [_Repair(set(), set()) for _ in before]
    if any(left):
        announce("trying nan_safe")
        repaired = plain.repaired(subgradient=False)
        exact = at_kinks = _repairs(plain, repaired)
        left = [sites - x.mended - x.wrong for sites, x in zip(left, exact, strict=True)]
        roots = any(site and site.operation in _ROOTS for sites in left for site in sites)
        if roots and any_nested(repaired.program.eqns, _is_a_norm, all_jaxprs):
            announce("trying subgradients")
            at_kinks = _repairs(plain, plain.repaired(subgradient=True))
    return [
        [
            _fault(
                cause,
                given=all(other.given for other in causes if other.site == cause.site),
                repairable=cause.site in outcome.mended,
                wrong_gradient=cause.site in outcome.wrong,
                kink=cause.site in lenient.mended - outcome.mended,
            )
            for cause in causes
        ]
        for causes, outcome, lenient in zip(before, exact, at_kinks, strict=True)
    ]


def _is_a_norm(eqn: JaxprEqn) -> bool:
    """Whether `nan_safe` has found a norm here. Without one, `subgradient` changes nothing."""
    return eqn.primitive.name == "treefreeze_root_of_zero"


def _repairs(plain: _Gradient, repaired: _Gradient) -> list[_Repair]:
    before = list(map(_sites, plain.causes()))
    if not repaired.ran:
        return [_Repair(set(), set()) for _ in before]
    if len(set().union(*before)) > 1:
        after = list(map(_sites, repaired.causes()))
    else:  # There is no need to ask which site remains.
        after = [old if bad.any() else set() for old, bad in zip(before, repaired.bad, strict=True)]
    # If the repaired gradient fails somewhere new, no repair can be promised.
    return [
        _Repair(old - new - wrong if new <= old else set(), wrong)
        for old, new, wrong in zip(
            before, after, map(_sites, _wrong_gradients(plain, repaired)), strict=True
        )
    ]


def _wrong_gradients(plain: _Gradient, repaired: _Gradient) -> list[list[Cause]]:
    """For each input, the causes whose repair gives a gradient that nearby points contradict."""
    mended = [np.asarray(old & ~new) for old, new in zip(plain.bad, repaired.bad, strict=True)]
    if any(mask.any() for mask in mended):
        wrong = contradicted(repaired.compiled, plain.args, repaired.gradients, mended)
        if any(mask.any() for mask in wrong):
            return [
                [cause for cause, mask in causes.items() if (mask & elements).any()]
                for causes, elements in zip(plain.causes(), wrong, strict=True)
            ]
    return [[] for _ in mended]


def _sites(causes: Iterable[Cause]) -> set[Site | None]:
    return {cause.site for cause in causes}


def _fault(cause: Cause, **facts: Any) -> Fault:
    site = cause.site
    if site is None:
        return Fault("nonfinite", None, Location(), **facts)
    place = site.operation, site.locate(cause.derived)
    return Fault("nonfinite", *place, in_solver=site.is_in_a_solver, **facts)


def contradicted(
    run: Callable[..., Any],
    args: Sequence[Operand],
    gradients: Sequence[Operand],
    repaired: Sequence[np.ndarray],
) -> list[np.ndarray]:
    """For each input, the elements whose repaired gradient differs from that on both sides.

    Where a `where` switches, the repaired gradient is that of the branch taken, which may not be
    that of the smooth function that was meant.

    Args:
        run: A function from the inputs to the value and its repaired gradients.
        args: The inputs.
        gradients: The gradients there.
        repaired: Masks of the elements to move and to check.
    """
    rng = np.random.default_rng(0)
    directions = [_direction(on_host(x), mask, rng) for x, mask in zip(args, repaired, strict=True)]

    def at(step: float) -> list[Any]:
        moved = [
            x + (step * d).astype(jnp.result_type(x)) if d.any() else x
            for x, d in zip(args, directions, strict=True)
        ]
        try:
            value, *found = run(moved)
        except RUNTIME_ERRORS:  # The function refuses this point.
            value, found = np.nan, [np.full(np.shape(x), np.nan) for x in args]
        return [_wide(value), *masked(found)]

    def masked(arrays: Sequence[Any]) -> list[np.ndarray]:
        return [_wide(array)[mask] for array, mask in zip(arrays, repaired, strict=True)]

    # Each of these has an axis for the steps, and one for the sides.
    samples = zip(*(at(sign * step) for step in _STEP_SIZES for sign in (1, -1)), strict=True)
    values, *nearby = (
        np.stack(each).reshape(len(_STEP_SIZES), 2, *each[0].shape) for each in samples
    )
    wrong = [np.zeros_like(mask) for mask in repaired]
    with np.errstate(all="ignore"):
        moves, centres = masked(directions), masked(gradients)
        here = sum(map(np.dot, centres, moves), np.zeros(())).real
        around = sum(map(np.dot, nearby, moves), np.zeros(())).real.mean(axis=1)
        measured = (values[:, 0] - values[:, 1]) / (2 * _STEP_SIZES)
        confirmed = np.abs(measured - around) < 0.2 * np.abs(here - around)
        for i, (centre, mask) in enumerate(zip(centres, repaired, strict=True)):
            rounding = max(1e-3, 8 * float(jnp.finfo(jnp.result_type(gradients[i])).eps))
            wrong[i][mask] = _jumps(nearby[i] - centre, rounding * np.abs(centre), confirmed)
    return wrong


def _wide(array: ArrayLike) -> np.ndarray:
    return np.asarray(on_host(array), complex if np.iscomplexobj(array) else float)


def _direction(x: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random step in the masked elements, each on its own scale."""
    size = np.abs(_wide(x))
    usable = np.isfinite(size) & (size > 0)
    scale = np.where(usable, size, np.median(size[usable]) if usable.any() else 1)
    return np.where(mask, scale * rng.uniform(0.5, 1, x.shape) * rng.choice([-1, 1], x.shape), 0)


def _jumps(gaps: np.ndarray, rounding: np.ndarray, confirmed: np.ndarray) -> np.ndarray:
    """The elements whose gap to the nearby gradients does not shrink with the step.

    `gaps` has shape `(steps, sides, elements)`. `confirmed` marks the steps at which finite
    differences of the function agree with the nearby gradients.
    """
    wrong = np.zeros(gaps.shape[2], bool)
    sizes = np.abs(gaps).max(axis=1)
    for i in range(len(gaps) - 2):
        gap = gaps[i + 2].mean(axis=0)
        steady = (np.abs(gaps[i : i + 3] - gap) < 0.2 * np.abs(gap)).all(axis=(0, 1))
        # A narrow but smooth feature closes its gap little by little, where a branch does at once.
        left = sizes[i + 2 :] / np.abs(gap)
        closing = (left[1:] < left[:-1] / 2) & (left[1:] > 0)
        gradual = (left[:-2] > 0.02) & (left[:-2] < 0.8) & closing[:-1] & closing[1:]
        found = steady & (np.abs(gap) > rounding) & ~gradual.any(axis=0)
        # A gap that opens only close to the point may come from cancellation, as in `1 - cos(x)`.
        if not confirmed[i : i + 3].any():
            found &= ~(sizes[:i] < 0.1 * np.abs(gap)).any(axis=0)
        # Among many kinks a few gaps agree by chance, but those are a small part of the whole.
        if np.sum(sizes[i + 2][found] ** 2) > 0.5 * np.nansum(sizes[i + 2] ** 2):
            wrong |= found
    return wrong
