"""`diagnose`: which line of the user's code makes a gradient NaN or zero, and what to do."""

import dataclasses
import linecache
import textwrap
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from treefreeze._errors import listed, quoted
from treefreeze._jaxprs.explain.faults import Fault, find_faults
from treefreeze._reports.advice import advise
from treefreeze._specs.coerce import SpecLike
from treefreeze._specs.resolve import resolve_trainable
from treefreeze._transforms.differentiate import value_and_aux
from treefreeze._transforms.gradients import zero_outside
from treefreeze._transforms.tracing import explain_concretization, own_nnx_objects
from treefreeze._trees.flatten import PyTree, flatten, replaced
from treefreeze._trees.leaves import describe, is_traced, shape_of
from treefreeze._trees.outline import Outline

_HEADLINES = {
    "nonfinite": "NaN or infinite gradient",
    "blocked": "Zero gradient",
    "unused": "Unused",
}


@dataclasses.dataclass(frozen=True)
class Finding:
    """One cause of a bad gradient.

    Attributes:
        kind: `"nonfinite"` if the operation made a NaN or infinity that reached these leaves'
            gradients; `"blocked"` if they reach the output only through operations with no slope;
            `"unused"` if they do not reach it.
        paths: The names of the leaves, in tree order.
        operation: The name of the JAX primitive, or of a function with a custom derivative.
        file: The file of your code that ran it.
        line: The line in that file. These three are `None` for `"unused"`.
        repairable: Whether `nan_safe` removes this cause.
        advice: What to do.
    """

    kind: Literal["nonfinite", "blocked", "unused"]
    paths: tuple[str, ...]
    operation: str | None
    file: str | None
    line: int | None
    repairable: bool
    advice: str
    _inside: str | None = dataclasses.field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        leaves = listed([quoted(path) if path else "the argument" for path in self.paths])
        lines = _wrap(f"{_HEADLINES[self.kind]}: {leaves}", "")
        if self.file and self.line:
            verb = "Stopped" if self.kind == "blocked" else "Caused"
            related = not self._inside or self._inside == self.operation
            operation = self.operation if related else f"{self.operation} (in {self._inside})"
            lines.append(f"  {verb} by {operation} at {self.file}:{self.line}")
            if source := linecache.getline(self.file, self.line).strip():
                lines.append(f"      {source}")
        return "\n".join([*lines, *_wrap(self.advice, "  ")])


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. Print it.

    Attributes:
        findings: The causes, non-finite ones first. Empty if the gradient is healthy.
        value: The function's value.
    """

    findings: list[Finding]
    value: float

    def __repr__(self) -> str:
        count = len(self.findings)
        if count:
            verdict = f"{count} problem{'s' * (count > 1)} with the gradient."
        else:
            verdict = "The gradient is finite, and can reach every trainable leaf."
        note = "" if np.isfinite(self.value) else f" The function's own value is {self.value}."
        return "\n\n".join([verdict + note, *map(str, self.findings)])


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

    It follows each NaN from the operation that made it, so one that never reaches a trainable
    element's gradient is not blamed. It runs the function several times, operation by operation and
    without its prints: call it outside `jit`, on the input that fails.

    Args:
        fun: A scalar function that `jax.jit` could trace.
        tree: The model, its first argument.
        *args: Its other arguments.
        has_aux: Whether `fun` returns `(value, aux)`.
        trainable: The gradients to look at, among the parameters.
        frozen: What to leave out of that.
        **kwargs: Its keyword arguments.

    Returns:
        A report to print. Its `findings` are empty if the gradient is healthy.

    Examples:
        >>> def loss(p):
        ...     return jnp.where(p["x"] > 0, jnp.sqrt(p["x"]), 0)
        >>> (finding,) = tfz.diagnose(loss, {"x": -1.0}).findings
        >>> finding.kind, finding.paths, finding.operation, finding.repairable
        ('nonfinite', ('x',), 'sqrt', True)
    """
    if any(map(is_traced, flatten((tree, args, kwargs))[0])):
        raise TypeError("diagnose needs the values of its arguments. Call it outside jit and grad.")
    outline = Outline(tree)
    picks = resolve_trainable(outline, trainable, frozen)
    positions = [position for position, pick in enumerate(picks) if pick is not False]
    arrays = [outline.leaves[position] for position in positions]

    def loss(arrays: list[Any]) -> Any:
        model = outline.treedef.unflatten(replaced(outline.leaves, positions, arrays))
        own, rest, keywords = own_nnx_objects((fun, args, kwargs))
        result = own(model, *rest, **keywords)
        value = value_and_aux(result)[0] if has_aux else result
        if shape_of(value) != ():
            raise TypeError(
                f"diagnose needs a function that returns one number, not {describe(value)}. Return "
                "a sum, or pass has_aux=True if it returns (value, aux)."
            )
        return value

    def restrict(gradients: list[Any]) -> list[Any]:
        return [zero_outside(g, picks[p]) for g, p in zip(gradients, positions, strict=True)]

    program = explain_concretization("diagnose", lambda: jax.make_jaxpr(loss)(arrays))
    value, faults = find_faults(program, arrays, restrict)
    paths: dict[Fault, list[str]] = {}
    for position, own_faults in zip(positions, faults, strict=True):
        for fault in dict.fromkeys(own_faults):
            paths.setdefault(fault, []).append(outline.names[position])
    findings = [_finding(fault, paths[fault]) for fault in sorted(paths, key=_order)]
    return Diagnosis(findings, float(value))


def _finding(fault: Any, paths: list[str]) -> Finding:
    file, line, inside = dataclasses.astuple(fault.location)
    advice = advise(fault)
    return Finding(
        fault.kind, tuple(paths), fault.operation, file, line, fault.repairable, advice, inside
    )


def _order(fault: Fault) -> tuple[int, str, int, str]:
    file, line = fault.location.file or "", fault.location.line or 0
    return list(_HEADLINES).index(fault.kind), file, line, fault.operation or ""


def _wrap(text: str, indent: str) -> list[str]:
    return textwrap.wrap(
        text, 88, initial_indent=indent, subsequent_indent="  ", break_on_hyphens=False
    )
