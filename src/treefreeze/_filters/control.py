"""`filter_scan` and `filter_cond`: JAX's loop and branch, for trees with leaves of any kind."""

import collections
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jaxtyping import ArrayLike

from treefreeze._calls.tracing import ShortTraceback, value_and_aux, watch_for_mutation
from treefreeze._errors import quoted
from treefreeze._filters.jit_cache import is_dynamic
from treefreeze._tree.flatten import hashable_key, replaced
from treefreeze._tree.leaves import describe, is_number
from treefreeze._tree.outline import Outline
from treefreeze._types import Operand, PyTree

_Carry = TypeVar("_Carry")
_T = TypeVar("_T")


class _Parts:
    """A tree, as its arrays and all else.

    Attributes:
        arrays: By name, so that JAX's own errors name them too.
    """

    def __init__(self, tree: PyTree) -> None:
        self._outline = outline = Outline(tree)
        counts = collections.Counter(outline.names)
        self._keys = {
            position: name if counts[name] == 1 else f"{name}#{position}"
            for position, name in enumerate(outline.names)
            if is_dynamic(outline.leaves[position])
        }
        self.arrays = {key: outline.leaves[position] for position, key in self._keys.items()}

    def rebuilt(self, arrays: dict[str, Operand]) -> PyTree:
        own = [arrays[key] for key in self._keys.values()]
        return self._outline.unflatten(replaced(self._outline.leaves, list(self._keys), own))

    def arrays_of(self, other: PyTree, what: str, sentence: str) -> dict[str, Operand]:
        """The arrays of a tree that must be like this one. `sentence` words a difference."""
        outline = self._outline
        found = outline.counterparts(other, what, same_statics=True)
        for name, old, new in zip(outline.names, outline.leaves, found, strict=True):
            if (is_dynamic(old) and is_dynamic(new)) or hashable_key(old) == hashable_key(new):
                continue
            shown = (describe(x) if is_dynamic(x) else repr(x) for x in (old, new))
            is_numeric = any(is_number(x) or is_dynamic(x) for x in (old, new))
            raise ValueError(
                f"{sentence.format(quoted(name), *shown)}.\n  Only arrays may differ, and other "
                f"leaves are static. "
                + ("Make it an array, with jnp.asarray." if is_numeric else "Use one and the same.")
            )
        return {key: found[position] for position, key in self._keys.items()}


def filter_scan(
    fun: Callable[[_Carry, Any], tuple[_Carry, Any]],
    init: _Carry,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[_Carry, Any]:
    """`jax.lax.scan` for any pytrees. Arrays are traced, and other leaves are static.

    Args:
        fun: From the carry and one row of `xs`, to the next carry and a result.
        init: The first carry. Its static leaves, which include Python numbers, may not change.
        xs: A tree whose arrays are scanned along their first axis, such as stacked layers. Each
            step gets its static leaves as they are.
        length: The number of steps, if `xs` has no array.
        reverse: Go from the last row to the first.
        unroll: How many steps to compile as one, as in JAX.

    Returns:
        The last carry, and the results with their arrays stacked.

    Raises:
        ValueError: A static leaf of the carry changes.

    Examples:
        >>> layers = {"act": jax.nn.relu, "w": jnp.full((3, 2, 2), 1.0)}
        >>> def step(h, layer):
        ...     return layer["act"](layer["w"] @ h), None
        >>> tfz.filter_scan(step, jnp.ones(2), layers)[0].tolist()
        [8.0, 8.0]
    """
    carry, rows, results = _Parts(init), _Parts(xs), []
    sentence = "In the carry, {} was {} and a step made it {}"

    def step(arrays: dict[str, Operand], row: dict[str, Operand]) -> Any:
        given = carry.rebuilt(arrays), rows.rebuilt(row)
        check_mutation = watch_for_mutation(given, "filter_scan")
        new, result = value_and_aux(fun(*given), "(carry, result)")
        check_mutation((new, result))
        results.append(_Parts(result))
        return carry.arrays_of(new, "carry", sentence), results[-1].arrays

    with ShortTraceback():
        last, stacked = jax.lax.scan(step, carry.arrays, rows.arrays, length, reverse, unroll)
    return carry.rebuilt(last), results[-1].rebuilt(stacked)


def filter_cond(
    pred: ArrayLike, true_fun: Callable[..., _T], false_fun: Callable[..., _T], *operands: Any
) -> _T:
    """`jax.lax.cond` for any pytrees. Arrays are traced, and other leaves are static.

    Args:
        pred: A scalar that chooses the branch. It may be traced.
        true_fun: A function of the operands.
        false_fun: Another, whose result has the same structure and static leaves.
        *operands: Any pytrees.

    Returns:
        The result of the branch that was chosen.

    Raises:
        ValueError: A static leaf differs between the two results.

    Examples:
        >>> def negated(model):
        ...     return {**model, "w": -model["w"]}
        >>> model = {"name": "line", "w": jnp.array(2.0)}
        >>> tfz.filter_cond(model["w"] > 0, negated, lambda model: model, model)
        {'name': 'line', 'w': Array(-2., dtype=float32, weak_type=True)}
    """
    given, results = _Parts(operands), []
    sentence = "In the result, {} is {} in one branch and {} in the other"

    def branch(fun: Callable[..., Any]) -> Callable[[dict[str, Operand]], Any]:
        def run(arrays: dict[str, Operand]) -> dict[str, Operand]:
            args = given.rebuilt(arrays)
            check_mutation = watch_for_mutation(args, "filter_cond")
            result = fun(*args)
            check_mutation(result)
            results.append(_Parts(result))
            return results[0].arrays_of(result, "each branch's result", sentence)

        return run

    with ShortTraceback():
        chosen = jax.lax.cond(pred, branch(true_fun), branch(false_fun), given.arrays)
    return results[0].rebuilt(chosen)
