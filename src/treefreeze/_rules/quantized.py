"""Frozen matrices that are kept in 4 or 8 bits."""

import dataclasses
import math
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp

from treefreeze._errors import quoted, quoted_list
from treefreeze._rules.codes import CODES_IN_A_BYTE, Codes
from treefreeze._rules.rule import Plan, Rule
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._tree.leaves import describe
from treefreeze._types import Shape


def quantized(spec: SpecLike, kind: Literal["nf4", "int8"] | str = "nf4") -> Rule:
    """Keep frozen matrices in 4 or 8 bits, alone or under an adapter (QLoRA).

    `rest` and `Trainer` hold only codes and scales, and the model gets the expanded values in the
    leaf's dtype. Each 64 elements along the last axis share a float32 scale. A compiled step
    expands a matrix a piece at a time where it is used, and a look-up expands only what it reads.

    Args:
        spec: The leaves to quantise, whole. None of their elements may train, except through
            `low_rank` or `adapted`. Vectors in the spec stay as they are.
        kind: `"nf4"` has the 16 values of bitsandbytes, and takes a seventh of the bytes of
            float32. `"int8"` rounds to 127 steps each way, and takes a little over a quarter.

    Returns:
        A rule, to pass as `via=`.

    Examples:
        >>> model = {"w": jnp.linspace(-1, 1, 64 * 64).reshape(64, 64)}
        >>> lora = tfz.low_rank("w", 4, in_axis=-1, key=jax.random.key(0))
        >>> params, rest = tfz.split(model, via=[lora, tfz.quantized("w", "int8")])
        >>> bool(abs(tfz.combine(params, rest)["w"] - model["w"]).max() < 1 / 254)
        True
    """
    spec = as_spec(spec)
    if not (isinstance(kind, str) and kind in CODES_IN_A_BYTE):
        raise ValueError(f'In quantized({spec!r}), `kind` must be "nf4" or "int8", not {kind!r}.')
    return QuantizedRule((spec,), kind)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedRule(Rule):
    _kind: ClassVar[str] = "quantized"
    _encodes: ClassVar[bool] = True

    kind: str

    def _governs(self, shape: Shape) -> bool:
        return len(shape) >= 2 and math.prod(shape) > 0

    def _plan(self, plan: Plan, index: int) -> None:
        outline, named = plan.outline, plan.reaches[index][0].picks
        if named and not plan.governed[index]:
            raise ValueError(
                f"{self!r} reaches no matrix in {quoted_list(outline.names[p] for p in named)}. "
                "Name a leaf with two or more axes."
            )
        # The members of a tie must go on being equal.
        for position, pick in plan.closure(plan.governed[index]).items():
            leaf = outline.leaves[position]
            subject = f"{self!r} reaches {quoted(outline.names[position])}"
            subject += "" if position in named else " through a tie"
            if pick is not True or not self._governs(jnp.shape(leaf)):
                raise ValueError(
                    f"{subject}, but not as a whole matrix.\n  Quantise whole leaves. If some "
                    "layers of a stack are to train in full, keep them in a leaf of their own."
                )
            if jnp.iscomplexobj(leaf):
                raise ValueError(
                    f"{subject}, which is {describe(leaf)}.\n  Only real leaves can be quantised, "
                    "so take it out of the spec with `-`."
                )
            form = plan.forms.get(position)
            is_trained = position in plan.sites and not (form and form.keeps_base)
            if is_trained or position in plan.computing:
                raise ValueError(
                    f"{subject}, of which elements {'train' if is_trained else 'are derived'}.\n  "
                    "A quantised leaf cannot change: leave it out of `trainable`, adapt it with "
                    "`low_rank` or `adapted`, or take it out of this rule's spec with `-`."
                )
            codes = Codes.planned(leaf, self.kind)
            if (other := plan.codes.setdefault(position, codes).kind) != self.kind:
                raise ValueError(
                    f'{subject} as "{self.kind}", and another rule does as "{other}".\n  Take one '
                    "spec from the other with `-`."
                )

    def _settings(self) -> str:
        return f", {self.kind}"
