"""`diagnose`: which line of the user's code makes a gradient NaN or zero, and what to do."""

import dataclasses
import itertools
import linecache
import re
import textwrap
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from treefreeze._calls.tracing import explain_concretization, own_nnx_objects, value_and_aux
from treefreeze._diagnose.advice import advise
from treefreeze._diagnose.blame import Stop
from treefreeze._diagnose.faults import Fault, examine
from treefreeze._diagnose.progress import stage_display
from treefreeze._errors import listed, printable, quoted
from treefreeze._regions.region import is_packed
from treefreeze._specs.coerce import SpecLike
from treefreeze._split.split import combine_split, layout_of, split
from treefreeze._tree.flatten import flatten
from treefreeze._tree.leaves import describe, is_traced, shape_of
from treefreeze._tree.outline import Outline
from treefreeze._types import Operands, PyTree

_HEADLINES = {
    "nonfinite": "NaN or infinite gradient",
    "error": "The gradient cannot be computed",
    "blocked": "Zero gradient",
    "unused": "Unused",
    "rounded": "Note: a rounding hides part of the gradient",
}
_WRONG_GRADIENT = "NaN gradient, or a wrong slope under nan_safe"
_ALL_ZERO = (
    "The gradient is all zero here, so training will not move. Unless this is the optimum, start "
    "elsewhere: look for two factors that both start at zero, or an activation that is saturated."
)


@dataclasses.dataclass(frozen=True)
class Finding:
    """One cause of a bad gradient.

    Attributes:
        kind: `"nonfinite"` if the operation made a NaN or infinity that reached these leaves'
            gradients; `"blocked"` if they reach the output only through non-differentiable steps;
            `"unused"` if they do not reach it; `"error"` if a run-time check such as a solver's
            fails, or a loop does not end, and no NaN explains that.
        paths: The names of the leaves, in tree order. Empty for `"error"`.
        operation: The name of the JAX primitive, or of a function with a custom derivative.
        file: The file of your code that ran it.
        line: The line in that file. These three are `None` for `"unused"`, and the first is for
            `"error"`.
        repairable: Whether `nan_safe` removes this cause, and gives a gradient that nearby points
            do not contradict.
        advice: What to do, or the error's message.
    """

    kind: Literal["nonfinite", "error", "blocked", "unused"]
    paths: tuple[str, ...]
    operation: str | None
    file: str | None
    line: int | None
    repairable: bool
    advice: str
    _inside: str | None = dataclasses.field(default=None, repr=False, compare=False)
    _headline: str | None = dataclasses.field(default=None, repr=False, compare=False)
    _libraries: tuple[tuple[str, int], ...] = dataclasses.field(
        default=(), repr=False, compare=False
    )

    def __str__(self) -> str:
        leaves = listed([quoted(path) if path else "the argument" for path in self.paths])
        headline = self._headline or _HEADLINES[self.kind]
        lines = _wrap(f"{headline}: {leaves}" if self.paths else f"{headline}.", "")
        related = not self._inside or self._inside == self.operation
        operation = self.operation if related else f"{self.operation} (in {self._inside})"
        verb = {"nonfinite": f"Caused by {operation}", "error": "Raised"}.get(self.kind)
        lines += _place(verb or f"Stopped by {operation}", self.file, self.line)
        for place in self._libraries:
            lines += _place("In a library,", *place)
        return "\n".join([*lines, *_wrap(self.advice, "  ")])


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. Print it.

    Attributes:
        findings: The causes, non-finite ones first. Empty if the gradient is healthy.
        value: The function's value. If a run-time check fails, it is the value past that check.
    """

    findings: list[Finding]
    value: float
    _is_zero: bool = dataclasses.field(default=False, compare=False)
    _stops: tuple[Stop, ...] = dataclasses.field(default=(), compare=False)
    _notes: tuple[Finding, ...] = dataclasses.field(default=(), compare=False)

    def __repr__(self) -> str:
        count = len(self.findings)
        if count:
            verdict = f"{count} problem{'s' * (count > 1)} with the gradient."
            verdict += " It is all zero." if self._is_zero else ""
        elif self._is_zero:
            verdict = "\n".join(_wrap(_ALL_ZERO, "", ""))
        else:
            verdict = "The gradient is finite, and can reach every trainable leaf"
            verdict += ", but not by every route." if self._notes else "."
        if not np.isfinite(self.value):
            verdict += f" The function's own value is {self.value}."
        everything = [*self.findings, *self._notes]
        shown = everything[:1]
        for before, each in itertools.pairwise(everything):
            is_repeat = each.advice == before.advice
            shown.append(dataclasses.replace(each, advice="As above.") if is_repeat else each)
        return "\n\n".join([verdict, *map(str, shown), *map(_describe, self._stops)])


def diagnose(
    fun: Callable[..., Any],
    tree: PyTree,
    /,
    *args: Any,
    has_aux: bool = False,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    **kwargs: Any,
) -> Diagnosis:
    """Explain why the gradient of `fun(tree, *args, **kwargs)` is NaN, infinite or always zero.

    It follows each NaN from the operation that made it, through loops and solvers, so one that
    never reaches a trainable element's gradient is not blamed. It runs the function several times
    without its prints, also at nearby points: call it outside `jit`, on the input that fails.
    If it takes more than two seconds, it shows its progress on standard error.

    Args:
        fun: A scalar function that `jax.jit` could trace.
        tree: The model, its first argument. For `combined(loss)`, pass `params, rest`.
        *args: Its other arguments.
        has_aux: Whether `fun` returns `(value, aux)`.
        trainable: A spec for the gradients to look at, among the parameters: a path pattern, a list
            of them, a predicate on leaves, a boolean mask, or a `Spec`.
        frozen: A spec for what to leave out of that.
        **kwargs: Its keyword arguments.

    Returns:
        A `Diagnosis` to print. Its `findings` are empty if the gradient is healthy. It also says
        if the gradient is all zero, if a rounding hides a part of it, and where it had to stop.

    Examples:
        >>> def loss(p):
        ...     return jnp.where(p["x"] > 0, jnp.sqrt(p["x"]), 0)
        >>> (finding,) = tfz.diagnose(loss, {"x": -1.0}).findings
        >>> finding.kind, finding.paths, finding.operation, finding.repairable
        ('nonfinite', ('x',), 'sqrt', True)
    """
    if any(map(is_traced, flatten((tree, args, kwargs))[0])):
        raise TypeError("diagnose needs the values of its arguments. Call it outside jit and grad.")
    params, rest = split(tree, trainable=trainable, frozen=frozen, masters=False)
    layout = layout_of(rest)

    def loss(arrays: Operands) -> Any:
        own, others, keywords = own_nnx_objects((fun, args, kwargs))
        result = own(combine_split(layout.as_params(arrays), rest), *others, **keywords)
        value = value_and_aux(result)[0] if has_aux else result
        if shape_of(value) != ():
            raise TypeError(
                f"diagnose needs a function that returns one number, not {describe(value)}. Return "
                "a sum, or pass has_aux=True if it returns (value, aux)."
            )
        return value

    arrays = layout.arrays_of(params)
    with stage_display("tracing the function") as announce:
        program = explain_concretization("diagnose", lambda: jax.make_jaxpr(loss)(arrays))
        value, faults, is_zero, stops = examine(program, arrays, announce)
    names = _names_in_the_model(tree)
    cases: dict[Fault, list[tuple[str, Fault]]] = {}
    for parameter, own_faults in zip(layout.parameters, faults, strict=True):
        for fault in own_faults:
            cases.setdefault(fault, []).append((names.get(parameter.name, parameter.name), fault))
    ordered = sorted(cases, key=_order)
    findings = [_finding(cases[fault]) for fault in ordered if fault.kind != "rounded"]
    notes = [_finding(cases[fault]) for fault in ordered if fault.kind == "rounded"]
    errors = [stop for stop in stops if stop.error]
    if errors and not any(finding.kind == "nonfinite" for finding in findings):
        findings.insert(0, _error(errors[0]))
        stops = [stop for stop in stops if stop is not errors[0]]
    return Diagnosis(findings, float(value), is_zero, tuple(stops), tuple(notes))


def _names_in_the_model(tree: PyTree) -> dict[str, str]:
    """In the `params` of a split, a packed leaf goes by its own name, without `.values`."""
    packed = map(is_packed, flatten(tree, is_leaf=is_packed)[0])
    names = itertools.compress(Outline(tree).names, packed)
    return {name: name.removesuffix("values").removesuffix(".") for name in names}


def _finding(cases: list[tuple[str, Any]]) -> Finding:
    """One finding from equal faults, each with the name of its leaf."""
    fault, paths = cases[0][1], tuple(dict.fromkeys(name for name, _ in cases))
    place = fault.location
    libraries = tuple(sorted({each.location.library for _, each in cases} - {None}))
    kind = "blocked" if fault.kind == "rounded" else fault.kind
    facts = kind, paths, fault.operation, place.file, place.line, fault.repairable
    headline = _WRONG_GRADIENT if fault.wrong_gradient else _HEADLINES[fault.kind]
    return Finding(*facts, advise(fault), place.inside, headline, libraries)


def _error(stop: Stop) -> Finding:
    place = stop.location.file, stop.location.line
    return Finding("error", (), None, *place, False, printable(stop.error or ""))


def _describe(stop: Stop) -> str:
    text = "Note: diagnose had to stop following a long loop, so the true cause may lie inside it."
    if stop.error:
        text = f"Note: computing the gradient raises an error. {printable(stop.error)}"
    place = _place("Raised" if stop.error else "Stopped", stop.location.file, stop.location.line)
    return "\n".join([*_wrap(text, ""), *place])


def _place(what: str, file: str | None, line: int | None) -> list[str]:
    if not (file and line):
        return []
    source = linecache.getline(file, line).strip()
    return [f"  {what} at {file}:{line}", *([f"      {source}"] if source else [])]


def _order(fault: Fault) -> tuple[int, str, int, str]:
    file, line = fault.location.file or "", fault.location.line or 0
    return list(_HEADLINES).index(fault.kind), file, line, fault.operation or ""


def _wrap(text: str, first: str, others: str = "  ") -> list[str]:
    """Lines that keep each piece of code whole."""
    text = re.sub("`[^`]*`", lambda code: code[0].replace(" ", "\N{NO-BREAK SPACE}"), text)
    lines = textwrap.wrap(
        text,
        88,
        initial_indent=first,
        subsequent_indent=others,
        break_on_hyphens=False,
        break_long_words=False,
    )
    return [line.replace("\N{NO-BREAK SPACE}", " ") for line in lines]
