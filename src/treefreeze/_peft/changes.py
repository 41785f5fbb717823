"""What the tensors that an adapter stores for one leaf do to it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from treefreeze._errors import quoted
from treefreeze._peft import modules, ties
from treefreeze._peft.config import CONFIG, Config
from treefreeze._peft.modules import module_of
from treefreeze._tree.leaves import describe, is_inexact_array, shape_of

# A leaf's stored tensors, by their roles.
Tensors = Mapping[str, Any]


class Misfit(Exception):
    """The adapter does not fit a leaf. The text is a sentence that names it."""


class Factors(NamedTuple):
    down: np.ndarray
    up: np.ndarray
    in_axes: tuple[int, ...]
    alpha: float

    def swapped(self) -> "Factors":
        """The same change to a matrix, with its other axis as the input."""
        return Factors(self.up.T, self.down.T, (1 - self.in_axes[0],), self.alpha)

    def by_rows(self) -> tuple[np.ndarray, ...]:
        """The factors in a form that is equal for an embedding and a layer tied to it."""
        down, up, _, alpha = self if self.in_axes == (0,) else self.swapped()
        return down, up, np.array(alpha)


class Rows(NamedTuple):
    """Ascending indices, and the values that belong there."""

    indices: np.ndarray
    values: np.ndarray


@dataclasses.dataclass
class Change:
    """What becomes of one leaf.

    Attributes:
        value: What replaces it, if anything.
        trains: Whether all of `value` trains.
        unties: Whether PEFT puts `value` in a copy of the module, which no tied layer sees.
        factors: Its low-rank part.
        rows: Its trained rows.
    """

    value: Any = None
    trains: bool = False
    unties: bool = False
    factors: Factors | None = None
    rows: Rows | None = None

    def agrees_with(self, other: Any) -> bool:
        """Whether two changes to a shared array agree. Only one needs rows or a tied value."""
        if (self.factors is None) != (other.factors is None):
            return False
        in_both = self.value is not None and other.value is not None
        pairs = [(self.value, other.value)] if in_both or self.unties or other.unties else []
        if self.factors:
            pairs += zip(self.factors.by_rows(), other.factors.by_rows(), strict=True)
        if self.rows and other.rows:
            pairs += zip(self.rows, other.rows, strict=True)
        return all(ties.same_values(*pair) for pair in pairs)


def change_of(
    name: str, tensors: Tensors, leaf: Any, config: Config, inputs_first: bool | None
) -> Change:
    """What the tensors stored for `name` do to `leaf`.

    Args:
        name: The leaf's name in the adapter.
        tensors: What is stored for it.
        leaf: The model's leaf.
        config: The adapter's options.
        inputs_first: Whether the leaf, if square, is `(inputs, outputs)`. `None` if unknown.
    """
    change, module = Change(tensors.get("")), module_of(name)
    if change.value is not None:
        if shape_of(change.value) != shape_of(leaf):
            raise Misfit(_sizes(name, f"has {describe(change.value)}", leaf))
        is_bias = name.rpartition(".")[2] == "bias" and config["bias"] != "none"
        change.unties = config.saves(module)
        change.trains = is_bias or change.unties
    if not (roles := tuple(sorted(tensors.keys() - {""}))):
        return change
    if not is_inexact_array(leaf) or not all(is_inexact_array(tensors[role]) for role in roles):
        found = ", ".join(describe(tensors[role]) for role in roles)
        raise Misfit(f"{_sizes(name, f'has {found}', leaf)} Both must be floating point.")
    change.trains = False
    if roles == (modules.ROWS,):
        change.rows = _rows(name, tensors[modules.ROWS], leaf, config.tokens(module))
    elif roles in (modules.LINEAR_FACTORS, modules.EMBEDDING_FACTORS):
        a, b = (tensors[role] for role in roles)
        in_axes = _in_axes(name, a, b, leaf, roles == modules.EMBEDDING_FACTORS, inputs_first)
        if len(a) != (rank := config.rank(module)):
            raise Misfit(
                f"{quoted(name)}: its factors have rank {len(a)}, but {CONFIG} says {rank}."
            )
        down, up = a.reshape(rank, -1).T, b.reshape(-1, rank).T
        change.factors = Factors(down, up, in_axes, config.alpha(module))
        _check_range(name, change.factors, leaf)
    else:
        raise Misfit(f"{quoted(name)}: the adapter has {' and '.join(roles)}, not two factors.")
    return change


def _sizes(name: str, clause: str, leaf: Any) -> str:
    return f"{quoted(name)}: the adapter {clause}, the model has {describe(leaf)}."


def _check_range(name: str, factors: Factors, leaf: Any) -> None:
    down, up = (float(abs(x).max(initial=0)) for x in (factors.down, factors.up))
    scaled = up * abs(factors.alpha) / len(factors.up)
    in_float32, in_leaf = (float(jnp.finfo(dtype).max) for dtype in (jnp.float32, leaf.dtype))
    if scaled > in_float32 or down * scaled > in_leaf:
        raise Misfit(
            f"{quoted(name)}: its factors overflow {leaf.dtype} under an alpha of "
            f'{factors.alpha:g}. Check "lora_alpha" and "alpha_pattern" in {CONFIG}.'
        )


def _rows(name: str, values: np.ndarray, leaf: Any, tokens: list[int]) -> Rows:
    if values.ndim != 2 or len(values) != len(tokens) or not tokens:
        raise Misfit(
            f"{quoted(name)}: its rows are {describe(values)}, but {CONFIG} lists {len(tokens)} in "
            '"trainable_token_indices".'
        )
    if leaf.shape[1:] != values.shape[1:] or max(tokens) >= leaf.shape[0]:
        raise Misfit(_sizes(name, f"has row {max(tokens)} of width {values.shape[1]}", leaf))
    order = np.argsort(tokens)
    return Rows(np.array(tokens)[order], values[order])


def _in_axes(
    name: str, a: np.ndarray, b: np.ndarray, leaf: Any, is_table: bool, inputs_first: bool | None
) -> tuple[int, ...]:
    if not (a.ndim == b.ndim >= 2 and len(a) == b.shape[1] and math.prod(b.shape[2:]) == 1):
        raise Misfit(f"{quoted(name)}: {describe(a)} and {describe(b)} are not two factors.")
    shape = (len(b), *a.shape[1:])
    fits = leaf.shape == shape and not is_table
    fits_transposed = a.ndim == 2 and leaf.shape == shape[::-1]
    if not (fits or fits_transposed):
        shape = shape[::-1] if is_table or (inputs_first and a.ndim == 2) else shape
        raise Misfit(_sizes(name, f"is for a weight of shape {shape}", leaf))
    if fits and fits_transposed and inputs_first is None:
        raise Misfit(
            f"{quoted(name)} is square, so either axis may be its input, and the shapes of the "
            f'other layers do not confirm "fan_in_fan_out" in {CONFIG}. Set that to true if '
            "the weights are (inputs, outputs), and to false if they are (outputs, inputs)."
        )
    return (0,) if fits_transposed and (inputs_first or not fits) else tuple(range(1, a.ndim))
