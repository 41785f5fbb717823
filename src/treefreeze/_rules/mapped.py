"""Changes of variable."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from treefreeze._errors import quoted
from treefreeze._regions.picks import Pick, flat_indices, put, take
from treefreeze._rules.rule import Rule, element_name
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._tree.leaves import describe, is_traced, on_host, shape_of
from treefreeze._types import Operand, Shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MappedRule(Rule):
    forward: Any
    inverse: Any

    def _kind(self) -> str:
        return "mapped"


def mapped(spec: SpecLike, forward: Callable[[Any], Any], inverse: Callable[[Any], Any]) -> Rule:
    """Train through a change of variables, such as the logarithm of a positive number.

    `params` holds `inverse(x)`, and the model gets `forward` of that. Each start must be one where
    `inverse(x)` is finite and `forward` undoes it.

    Args:
        spec: The elements to map. Frozen ones are left alone.
        forward: From free numbers to the model's values. It keeps the shape, and is elementwise
            unless the whole leaf is mapped.
        inverse: Its inverse.

    Returns:
        A rule, to pass as `via=`.

    Examples:
        >>> params, rest = tfz.split({"noise": 1.0}, via=tfz.mapped("noise", jnp.exp, jnp.log))
        >>> float(params["noise"]), float(tfz.combine(params, rest)["noise"])
        (0.0, 1.0)
    """
    if not (callable(forward) and callable(inverse)):
        raise TypeError('mapped takes a spec and two functions: mapped("x", jnp.exp, jnp.log).')
    return MappedRule((as_spec(spec),), forward, inverse)


class MappedPart(NamedTuple):
    """One rule's share of a leaf: the rule's index, and its elements among the free ones."""

    rule: int
    pick: Pick


def to_model(rules: Sequence[Any], mappings: Sequence[MappedPart], values: Any) -> Operand:
    """A leaf's free values, in the model's units."""
    for index, pick in mappings:
        own = jnp.asarray(rules[index].forward(take(pick, values)))
        values = put(pick, values, own.astype(jnp.result_type(values)))
    return values


def from_model(
    rule: MappedRule,
    pick: Pick,
    values: Array,
    unchecked: Pick,
    name: str,
    shape: Shape,
    free: Pick,
) -> Array:
    """`values`, the `free` elements of a leaf, with `inverse` applied to those in `pick`."""
    start = take(pick, values)
    inverted = _same_shape(rule, "inverse", start, name)
    back = _same_shape(rule, "forward", inverted, name)
    if is_traced(back):
        return put(pick, values, inverted)
    among_free = flat_indices(pick, values.shape)
    wrong = _not_undone(rule, start, inverted, back).ravel()
    if (wrong := wrong & ~np.isin(among_free, flat_indices(unchecked, values.shape))).any():
        place = int(np.argmax(wrong))
        element = element_name(name, shape, flat_indices(free, shape)[among_free[place]])
        x, y, z = (on_host(array).flat[place] for array in (start, inverted, back))
        raise ValueError(
            f"{quoted(element)} starts at {x}, where the `inverse` of {rule!r} gives {y} and "
            f"`forward` of that gives {z}.\n  Start where the inverse is finite and `forward` "
            "undoes it, and pass the functions in that order: forward, inverse."
        )
    return put(pick, values, inverted)


def _same_shape(rule: MappedRule, which: str, values: Array, name: str) -> Array:
    result = getattr(rule, which)(values)
    if shape_of(result) != values.shape or jnp.iscomplexobj(result) > jnp.iscomplexobj(values):
        raise ValueError(
            f"The `{which}` of {rule!r} turned {describe(values)} of {quoted(name)} into "
            f"{describe(result)}. It must keep the shape, and real values real."
        )
    return jnp.asarray(result).astype(values.dtype)


def _not_undone(rule: MappedRule, start: Array, inverted: Array, back: Array) -> np.ndarray:
    """Which elements `forward` does not take back to their start, allowing for rounding."""
    # Rounding the free number moves the result by as much as the map's derivative says.
    rounding = min(64 * float(jnp.finfo(start.dtype).eps), 0.03)
    nudged = rule.forward(inverted + rounding * (1 + abs(inverted)))
    x, y, z, near = (on_host(a).astype(complex) for a in (start, inverted, back, nudged))
    with np.errstate(invalid="ignore"):
        slack = np.nan_to_num(abs(near - z), posinf=0) + rounding * abs(x)
        return np.asarray(~np.isfinite(y) | ~(abs(z - x) <= slack))
