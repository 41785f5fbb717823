"""What `adapted` and `low_rank` share: the leaf stays as it is, and arrays beside it train."""

import abc
import dataclasses
import numbers
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from treefreeze._errors import SelectionError, quoted, quoted_list
from treefreeze._regions.arrays import in_device_memory, in_memory_of, mesh_sharding, with_sharding
from treefreeze._regions.picks import Pick, fingerprint, intersection, put, take
from treefreeze._regions.region import Block, Region
from treefreeze._rules.form import Form, Part, Site
from treefreeze._rules.rule import Plan, Rule
from treefreeze._tree.flatten import static_key
from treefreeze._tree.leaves import describe, is_array, is_key, is_too_wide, on_host
from treefreeze._tree.outline import Outline
from treefreeze._types import NDArray, Operand, PyTree, Shape

STACKED_FIRST = "Stacked axes come first: if another axis counts layers, move it to the front."


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter(Form, abc.ABC):
    """The form of a leaf under an adapter.

    Attributes:
        rule: The index of its rule, among those of the split.
        stacked: How many leading axes count layers. Each array has those axes too.
        treedef: The structure of its node in `params`.
        types: For each array of one layer: its name in the node, its shape and its dtype.
    """

    keeps_base: ClassVar[bool] = True

    rule: int
    stacked: int
    treedef: Any = dataclasses.field(metadata={"static": True})
    types: tuple[tuple[str, Shape, Any], ...] = dataclasses.field(metadata={"static": True})

    @abc.abstractmethod
    def apply_to_layer(self, layer: Operand, arrays: Sequence[Operand]) -> Array:
        """One adapted layer, in its own dtype."""

    def apply(self, layers: Operand, arrays: Sequence[Operand]) -> Array:
        return over_layers(self.apply_to_layer, self.stacked)(layers, list(arrays))

    def merged(self, base: Any, layers: Pick, arrays: Sequence[Operand]) -> NDArray:
        """The leaf `base`, with those `layers` adapted."""
        array = jnp.asarray(base)
        new = self.apply(in_device_memory(take(layers, array)), arrays)
        return in_memory_of(array, put(layers, base if is_too_wide(base) else array, new))

    def parts(self, site: Site) -> list[Part]:
        parts = []
        for path, shape, dtype in self.types:
            full_shape, pick = (*site.shape[: self.stacked], *shape), site.pick
            own: Any = self.share(pick, full_shape) if isinstance(pick, Region) else pick
            parts.append(Part(path, full_shape, own, site.dtype_in_params(dtype)))
        return parts

    def node(self, arrays: Sequence[Any], free: Pick) -> PyTree:
        return self.treedef.unflatten(arrays)

    def values(self, arrays: Sequence[Operand]) -> Any:
        return list(arrays)

    def identity(self, rules: Sequence[Any], position: int) -> object:
        data = rules[self.rule].key_data
        key = None if data is None else static_key(on_host(data))
        return type(self), self.stacked, self.treedef, self.types, key

    def share(self, pick: Region, full_shape: Shape) -> Pick | None:
        if not (isinstance(pick, Block) and _takes_whole_layers(pick, self.stacked)):
            return None
        within_layer = [None] * (len(full_shape) - self.stacked)
        return Block(full_shape, (*pick.axes[: self.stacked], *within_layer))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AdapterRule(Rule):
    """A rule that gives each leaf that it reaches, and that trains, an `Adapter`."""

    stacked: int
    key_data: Any
    key_impl: str | None

    @abc.abstractmethod
    def _adapter(self, index: int, site: Site, sharding: Any) -> Adapter:
        """The form of one leaf with this `mesh_sharding`, if this is the rule at `index`."""

    def _key_for(self, name: str) -> PRNGKeyArray:
        key = jax.random.wrap_key_data(self.key_data, impl=self.key_impl)
        return jax.random.fold_in(key, zlib.crc32(name.encode(errors="backslashreplace")))

    def _plan(self, plan: Plan, index: int) -> None:
        named, sites = plan.reaches[index][0].picks, plan.sites
        reached = {p: intersection(named[p], sites[p].pick) for p in named if p in sites}
        reached = {position: pick for position, pick in reached.items() if pick is not False}
        if not (reached or plan.may_idle or self._is_resolved):
            shown = quoted_list(plan.outline.names[position] for position in named) or "nothing"
            raise SelectionError(
                f"{self!r} reaches nothing that trains: it has {shown}. A rule selects nothing, so "
                "name its leaves in `trainable` too."
            )
        alike: dict[object, Adapter] = {}  # To find one may take tracing the user's functions.
        for position in sorted(reached.keys() & plan.governed[index].keys()):
            site = sites[position]
            self._check_alone(plan, index, position)
            kind = site.shape, site.dtype, mesh_sharding(plan.outline.leaves[position])
            form = alike.get(kind) or self._adapter(index, site, kind[2])
            plan.forms[position] = alike[kind] = form
            is_alike = fingerprint(reached[position]) == fingerprint(site.pick)
            if not (is_alike and _takes_whole_layers(site.pick, self.stacked)):
                raise ValueError(
                    f"{self._misfit(site)}: it reaches only some elements of a layer, or only some "
                    "of the layers that train.\n  Select whole layers, alike in the rule and in "
                    f"`trainable`. If the first axis counts layers, pass stacked=1. {STACKED_FIRST}"
                    " To adapt a slice of a matrix, take the slice in the `apply` of `adapted`."
                )

    def _check_alone(self, plan: Plan, index: int, position: int) -> None:
        for other, pick in plan.others_at(index, position):
            if other._computes or intersection(pick, plan.sites[position].pick) is not False:
                remedy = "An adapter shares its leaf with no other rule. Take one spec from the "
                remedy += "other with `-`."
                if isinstance(other, AdapterRule):
                    remedy += ' To put one adapter on another, see "Stack adapters" in the manual.'
                plan.refuse_overlap(self, other, position, remedy)

    def _misfit(self, site: Site) -> str:
        return f"{self!r} does not fit {quoted(site.name)}, of shape {site.shape}"


def _takes_whole_layers(pick: Pick, stacked: int) -> bool:
    return pick is True or (isinstance(pick, Block) and max(pick.cut_axes) < stacked)


def over_layers(fun: Callable[..., Any], stacked: int) -> Callable[..., Any]:
    """`fun` for each layer. The first array of its arguments is the layers."""
    for _ in range(stacked):
        fun = jax.vmap(fun)

    def run(*args: Any) -> Any:
        layers = jax.tree.leaves(args)[0]
        if any(spec := jax.typeof(layers).sharding.spec[:stacked]):
            # `vmap` needs its axis to be sharded alike in all arguments.
            sharding = mesh_sharding(layers)

            def aligned(x: Operand) -> Operand:
                own = jax.P(*spec, *jax.typeof(x).sharding.spec[stacked:])
                return with_sharding(x, sharding.update(spec=own))

            args = jax.tree.map(aligned, args)
        return fun(*args)

    return run


def structure_of(node: PyTree) -> tuple[Any, tuple[tuple[str, Shape, Any], ...]]:
    """The `treedef` and `types` of an adapter, from the abstract node of one layer."""
    outline = Outline(node)
    pairs = zip(outline.names, outline.leaves, strict=True)
    return outline.treedef, tuple((name, x.shape, x.dtype) for name, x in pairs)


def common_fields(
    call: str, stacked: Any, key: Any, requirements: Mapping[str, bool]
) -> tuple[int, Any, str | None]:
    """The fields of an `AdapterRule`, after checking them and the `call`'s other arguments."""
    is_raw_key = is_array(key) and key.ndim == 1 and key.dtype == jnp.uint32
    requirements = {
        **requirements,
        f"`stacked` must be a count of axes, not {stacked!r}": is_int(stacked) and stacked >= 0,
        f"`key` must be one key, such as jax.random.key(0), not {describe(key)}": (
            key is None or is_raw_key or (is_key(key) and key.shape == ())
        ),
    }
    for problem, met in requirements.items():
        if not met:
            raise ValueError(f"In {call}, {problem}.")
    if key is None:
        return int(stacked), None, None
    key = jax.random.wrap_key_data(key) if is_raw_key else key
    return int(stacked), jax.random.key_data(key), str(jax.random.key_impl(key))


def is_int(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
