"""The general adapter: any function of a frozen leaf and some arrays that train."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from treefreeze._regions.arrays import in_device_memory
from treefreeze._regions.picks import Pick, take
from treefreeze._regions.region import Region
from treefreeze._rules.adapter import Adapter, AdapterRule, common_fields, over_layers, structure_of
from treefreeze._rules.codes import expanded
from treefreeze._rules.form import Site, definition
from treefreeze._rules.rule import Rule, failure
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.spec import display_name
from treefreeze._tree.leaves import as_strong_array, describe, is_inexact_array, shape_of
from treefreeze._types import Operand, PyTree


def adapted(
    spec: SpecLike,
    init: Callable[[Any, Any], PyTree],
    apply: Callable[[Any, PyTree], Any],
    *,
    key: PRNGKeyArray | Any = None,
    stacked: int = 0,
) -> Rule:
    """Train leaves through an adapter of your own, such as DoRA or IA3, on unchanged model code.

    Each leaf stays as it is. `params` holds `init(leaf, key)` in its place, and the model gets
    `apply(leaf, that)`, cast to the leaf's dtype. Any `apply` gives the right gradient. One that
    adds products of thin matrices, or scales rows or columns, of the leaf or of a slice, is also as
    cheap as if it were written into the model.

    Args:
        spec: The leaves to adapt. Only those that are also `trainable` get an adapter.
        init: A JAX function from a leaf and a key to any pytree of inexact arrays. They are named
            under the leaf, as in `q.weight.gain`.
        apply: A JAX function from a leaf and such a pytree to an array of the leaf's shape.
        key: A JAX random key, from which each leaf and layer gets one of its own. Without it,
            `init` gets `None`.
        stacked: How many leading axes are layers or experts. Both functions see one at a time.

    Returns:
        A rule, to pass as `via=`.

    Examples:
        >>> ia3 = tfz.adapted("w", lambda w, key: jnp.ones(len(w)), lambda w, g: g[:, None] * w)
        >>> params, rest = tfz.split({"w": jnp.ones((2, 3))}, via=ia3)
        >>> tfz.combine({"w": params["w"].at[1].set(5)}, rest)["w"].tolist()
        [[1.0, 1.0, 1.0], [5.0, 5.0, 5.0]]
    """
    spec = as_spec(spec)
    if not (callable(init) and callable(apply)):
        raise TypeError(
            "adapted takes a spec and two functions: init(leaf, key), apply(leaf, that)."
        )
    return AdaptedRule((spec,), *common_fields(f"adapted({spec!r})", stacked, key, {}), init, apply)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class CustomAdapter(Adapter):
    fun: Any

    @property
    def kind(self) -> str:
        return "adapted"

    def apply_to_layer(self, layer: Operand, arrays: Sequence[Operand]) -> Array:
        return jnp.asarray(self.fun(layer, self.treedef.unflatten(arrays))).astype(layer.dtype)

    def start(self, rules: Sequence[Any], site: Site, values: Any, known: Pick) -> list[Array]:
        rule, stack, pick = rules[self.rule], site.shape[: self.stacked], site.pick
        # A layer's number in the whole stack gives it the same key whichever others are selected.
        numbers = np.arange(math.prod(stack)).reshape(stack)
        if isinstance(pick, Region):
            numbers = take(self.share(pick, stack) or True, numbers)

        def init(layer: Array, number: Operand) -> list[Any]:
            return jax.tree.leaves(rule._init_layer(site.name, layer, number))

        layers = in_device_memory(as_strong_array(take(pick, expanded(values))))
        pairs = zip(over_layers(init, self.stacked)(layers, numbers), self.parts(site), strict=True)
        return [as_strong_array(array).astype(part.dtype) for array, part in pairs]

    def identity(self, rules: Sequence[Any], position: int) -> object:
        return super().identity(rules, position), definition((rules[self.rule].init, self.fun))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AdaptedRule(AdapterRule):
    _kind: ClassVar[str] = "adapted"

    init: Any
    apply: Any

    def _init_layer(self, name: str, layer: Array, number: Any) -> PyTree:
        has_key = self.key_data is not None
        return self.init(
            layer, jax.random.fold_in(self._key_for(name), number) if has_key else None
        )

    def _abstract_node(self, name: str, layer: jax.ShapeDtypeStruct) -> PyTree:
        return jax.eval_shape(lambda layer: self._init_layer(name, layer, 0), layer)

    def _adapter(self, index: int, site: Site, sharding: Any) -> Adapter:
        subject = self._misfit(site)
        if len(site.shape) < self.stacked:
            raise ValueError(f"{subject}: it has fewer axes than stacked={self.stacked}.")
        own = sharding and sharding.update(spec=jax.P(*sharding.spec[self.stacked :]))
        layer = jax.ShapeDtypeStruct(site.shape[self.stacked :], site.dtype, sharding=own)
        try:
            node = self._abstract_node(site.name, layer)
        except Exception as error:
            remedy = "Write it in JAX, to return a pytree of arrays. "
            if self.key_data is None:
                remedy += "It gets a key only if you pass `key` to `adapted`. "
            subject += f". On {describe(layer)}, its `init` raised"
            raise failure(subject, error, remedy + _ONLY_SOME) from error
        treedef, types = structure_of(node)
        arrays = jax.tree.leaves(node)
        if not arrays or not all(map(is_inexact_array, arrays)):
            found = ", ".join(map(describe, arrays)) or "no array"
            raise ValueError(
                f"{subject}: its `init` gave {found}.\n  Return a pytree of floating or complex "
                "arrays, all of which train. Let `apply` close over anything else."
            )
        held = [x.update(dtype=site.dtype_in_params(x.dtype), weak_type=False) for x in arrays]
        self._check_apply(subject, layer, treedef.unflatten(held))
        return CustomAdapter(index, self.stacked, treedef, types, self.apply)

    def _check_apply(self, subject: str, layer: jax.ShapeDtypeStruct, node: PyTree) -> None:
        try:
            result = jax.eval_shape(lambda *args: self.apply(*args), layer, node)
        except Exception as error:
            subject += f". On {describe(layer)} and what `init` gave, its `apply` raised"
            raise failure(subject, error, f"Check the shapes in both. {_ONLY_SOME}") from error
        if shape_of(result) != layer.shape or jnp.iscomplexobj(result) > jnp.iscomplexobj(layer):
            raise ValueError(
                f"{subject}: its `apply` turned {describe(layer)} into {describe(result)}.\n  "
                "Return the whole adapted array, in its own shape, and keep real values real."
            )

    def _stand_in(self, leaf: Any) -> PyTree:
        layer = jax.ShapeDtypeStruct(jnp.shape(leaf)[self.stacked :], jnp.result_type(leaf))
        try:
            return jax.tree.map(lambda _: leaf, self._abstract_node("", layer))
        except Exception:  # The rule need not fit a leaf until that trains.
            return None

    def _label(self) -> str:
        name = display_name(self.apply)
        return f"adapted({name})" if name.isidentifier() else "adapted"

    def _settings(self) -> str:
        return f", stacked {self.stacked}"


_ONLY_SOME = "If it is meant for other leaves, narrow the spec; for layers, pass `stacked`."
