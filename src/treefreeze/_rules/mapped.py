"""Changes of variable."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from treefreeze._calls.tracing import NEEDS_A_VALUE
from treefreeze._errors import quoted, quoted_list, warn
from treefreeze._regions.picks import (
    Pick,
    Picks,
    difference,
    fingerprint,
    flat_indices,
    intersection,
    packed_shape,
    put,
    take,
    within,
)
from treefreeze._rules import log_det, map_probes
from treefreeze._rules.form import Form, Part, Site, definition
from treefreeze._rules.rule import Plan, Rule, element_name, failure, reach_of
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.spec import display_name
from treefreeze._tree.leaves import describe, is_traced, on_host, shape_of
from treefreeze._types import Operand, Shape


def mapped(spec: SpecLike, forward: Callable[[Any], Any], inverse: Callable[[Any], Any]) -> Rule:
    """Train through a change of variables, such as the logarithm of a positive number.

    `params` holds `inverse(x)`, and the model gets `forward` of that. Each start must be one where
    `inverse(x)` is finite and `forward` undoes it.

    Args:
        spec: The elements to map, a leaf at a time. Frozen ones are left alone.
        forward: From free numbers to the model's values. It may mix elements that all train, and
            may change the shape of a whole leaf, as a bijector onto the simplex does.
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


class Share(NamedTuple):
    """One rule's share of a leaf: its index, its function, and its elements among the free ones."""

    rule: int
    forward: Any
    pick: Pick


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Mapping(Form):
    """The form of a leaf with mapped elements.

    Attributes:
        shares: The maps.
        shape: That of the free numbers, if it differs from the leaf's.
        free_limits: The low and high limits of the free numbers, if the leaf has any.
    """

    shares: tuple[Share, ...]
    shape: Shape | None = None
    free_limits: Any = None

    @property
    def kind(self) -> str:
        return "mapped"

    def parts(self, site: Site) -> list[Part]:
        [part] = super().parts(site)
        return [part if self.shape is None else part._replace(full_shape=self.shape)]

    def start(self, rules: Sequence[Any], site: Site, values: Any, known: Pick) -> list[Array]:
        unchecked = within(site.free, known)
        for index, _, pick in self.shares:
            values = put(pick, values, rules[index]._inverted(site, values, pick, unchecked))
        return [values if self.free_limits is None else jnp.clip(values, *self.free_limits)]

    def values(self, arrays: Sequence[Operand]) -> Any:
        [values] = arrays
        for _, forward, pick in self.shares:
            own = jnp.asarray(forward(take(pick, values)))
            values = put(pick, values, own.astype(jnp.result_type(values)))
        return values

    def log_det(self, rules: Sequence[Any], site: Site, arrays: Sequence[Operand]) -> Any:
        values = jnp.asarray(arrays[0])
        return sum(
            rules[index]._log_det(site, take(pick, values)) for index, _, pick in self.shares
        )

    def identity(self, rules: Sequence[Any], position: int) -> object:
        return [
            (definition(forward), fingerprint(reach_of(rules[index])[0][position]))
            for index, forward, _ in self.shares
        ]

    def affected(self, site: Site, changes: Pick) -> Pick:
        if changes is False or self.shape is not None:
            return changes is not False
        free = packed_shape(site.free, site.shape)
        probes = ((f, packed_shape(pick, free), site.dtype) for _, f, pick in self.shares)
        return any(map_probes.mixes(*probe) for probe in probes) or changes

    def within(self, rules: Sequence[Any], site: Site, low: Array, high: Array) -> Form:
        limits = low, high
        for index, _, pick in self.shares:
            own = take(pick, low), take(pick, high)
            if any(is_traced(side) or np.isfinite(on_host(side)).any() for side in own):
                own = rules[index]._free_limits(site, *own, self.shape is None)
                limits = tuple(put(pick, *pair) for pair in zip(limits, own, strict=True))
        if self.shape is not None:
            limits = tuple(jnp.full(self.shape, end, low.dtype) for end in (-np.inf, np.inf))
        return dataclasses.replace(self, free_limits=limits)

    def limits(self, low: Array, high: Array) -> tuple[Array, Array]:
        return self.free_limits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MappedRule(Rule):
    _kind: ClassVar[str] = "mapped"

    forward: Any
    inverse: Any

    def _plan(self, plan: Plan, index: int) -> None:
        named, mapped_here = plan.governed[index], {}
        reached = plan.closure(named)
        for position in sorted(reached.keys() & plan.sites.keys()):
            site, form = plan.sites[position], plan.forms.get(position, Mapping(()))
            own = intersection(reached[position], site.free)
            if own is False or not isinstance(form, Mapping):  # An adapter refuses by itself.
                continue
            pick = within(site.free, own)
            for other in form.shares:
                if intersection(other.pick, pick) is not False:
                    remedy = "Compose the two maps into one, or take one spec from the other."
                    plan.refuse_overlap(plan.rules[other.rule], self, position, remedy)
            is_named = intersection(named.get(position, False), own) is not False
            self._check_not_cut(site, named[position] if is_named else reached[position], own)
            shape = self._free_shape(site, plan.outline.leaves[position]) if own is True else None
            plan.forms[position] = Mapping((*form.shares, Share(index, self.forward, pick)), shape)
            mapped_here[position] = own
        if mapped_here and not self._is_resolved:
            self._warn_of_ties(plan, named, reached, mapped_here)

    def _check_not_cut(self, site: Site, reached: Pick, own: Pick) -> None:
        """Refuse to map the free elements alone, if that is another map than the one given."""
        if difference(reached, own) is not False:
            inside = within(reached, intersection(reached, own))
            if map_probes.mixes(
                self.forward, packed_shape(reached, site.shape), site.dtype, inside
            ):
                raise ValueError(
                    f"{self!r} reaches elements of {quoted(site.name)} that are frozen, tied or "
                    "derived, but it is not elementwise: its function mixes elements.\n  Train or "
                    "freeze them together; or map only the free ones, by a function made for those."
                )

    def _free_shape(self, site: Site, leaf: Any) -> Shape | None:
        """The shape of `inverse` of a whole leaf, if that is not the leaf's own."""
        like = jax.ShapeDtypeStruct(site.shape, site.dtype_in_params(site.dtype))
        try:
            shape = shape_of(jax.eval_shape(lambda x: self.inverse(x), like))
        except NEEDS_A_VALUE:  # It is written in NumPy, or checks its argument.
            is_known = not (is_traced(leaf) or isinstance(leaf, jax.ShapeDtypeStruct))
            shape = self._call("inverse", jnp.asarray(leaf), site).shape if is_known else None
        except Exception as error:
            raise self._failure("inverse", like, site, error) from error
        return None if shape == site.shape else shape

    def _warn_of_ties(self, plan: Plan, named: Picks, reached: Picks, own: Picks) -> None:
        """Warn of a map that looks meant as a relation between the members of a tie."""
        unnamed = {p: difference(pick, named.get(p, False)) for p, pick in reached.items()}
        if not (names := [plan.outline.names[p] for p, x in unnamed.items() if x is not False]):
            return
        position = min(own)
        shape, dtype = (
            packed_shape(own[position], plan.sites[position].shape),
            plan.sites[position].dtype,
        )
        names_only_followers = any(intersection(own[p], unnamed[p]) is not False for p in own)
        probe = self.forward, shape, dtype
        if map_probes.is_affine(*probe) or (names_only_followers and not map_probes.mixes(*probe)):
            warn(
                f"{self!r} also maps {quoted_list(names)}, which a tie keeps equal to what it "
                "names. To make one a function of the other, use `derived` in place of both rules. "
                "If all are meant to be mapped, name them all."
            )

    def _inverted(self, site: Site, values: Array, pick: Pick, unchecked: Pick) -> Array:
        """`inverse` of `pick` of a leaf's free `values`, checked against `forward`."""
        start = take(pick, values)
        inverted = self._call("inverse", start, site)
        may_reshape = pick is True and site.free is True
        self._check_shape("inverse", start, inverted, None if may_reshape else start.shape, site)
        inverted = map_probes.uncached(inverted, values.dtype)
        back = self._call("forward", inverted, site)
        self._check_shape("forward", inverted, back, start.shape, site)
        if is_traced(back):
            return inverted
        among_free = flat_indices(pick, values.shape)
        wrong = map_probes.not_undone(self.forward, start, inverted, back).ravel()
        if (wrong := wrong & ~np.isin(among_free, flat_indices(unchecked, values.shape))).any():
            place = int(np.argmax(wrong))
            flat_index = flat_indices(site.free, site.shape)[among_free[place]]
            x, y, z = (on_host(array) for array in (start, inverted, back))
            free = y.flat[place] if y.shape == x.shape else np.array2string(y.ravel(), threshold=6)
            raise ValueError(
                f"{quoted(element_name(site.name, site.shape, flat_index))} starts at "
                f"{x.flat[place]}, where the `inverse` of {self!r} gives {free} and `forward` of "
                f"that gives {z.flat[place]}.\n  Start where the inverse is finite and `forward` "
                "undoes it, and pass the functions in that order: forward, inverse."
            )
        return inverted

    def _log_det(self, site: Site, free: Array) -> Array:
        subject = f"{self!r} has no log-determinant for {quoted(site.name)}"
        if jnp.iscomplexobj(free):
            raise ValueError(f"{subject}, which is complex. Keep its two parts as real numbers.")
        if log_det.is_elementwise(self.forward, free):
            return log_det.of_elementwise(self.forward, free)
        if log_det.is_redundant(self.forward, self.inverse, free):
            raise ValueError(
                f"{subject}: it takes many free numbers to the same values, so a sampler would "
                "drift among those.\n  Use a bijector with fewer free numbers, such as "
                "stick-breaking in place of softmax."
            )
        return log_det.of_any(self.forward, free)

    def _call(self, which: str, values: Array, site: Site) -> Array:
        try:
            return jnp.asarray(getattr(self, which)(values))
        except Exception as error:
            raise self._failure(which, values, site, error) from error

    def _failure(self, which: str, values: Any, site: Site, error: Exception) -> ValueError:
        subject = f"On {describe(values)} of {quoted(site.name)}, the `{which}` of {self!r} raised"
        remedy = (
            "A map gets the free elements of one leaf at a time. For a relation between leaves, "
            "such as a sum to one, use `derived`, or keep the numbers in one array."
        )
        return failure(subject, error, remedy)

    def _check_shape(
        self, which: str, given: Array, result: Array, shape: Shape | None, site: Site
    ) -> None:
        if shape not in (None, result.shape) or jnp.iscomplexobj(result) > jnp.iscomplexobj(given):
            raise ValueError(
                f"The `{which}` of {self!r} turned {describe(given)} of {quoted(site.name)} into "
                f"{describe(result)}. Together the two functions must keep the shape, and real "
                "values real.\n  Each may change the shape only if all of a leaf is free."
            )

    def _free_limits(self, site: Site, low: Array, high: Array, keeps_shape: bool) -> Any:
        subject = f"{quoted(site.name)} is bounded, and under {self!r}, which"
        remedy = "Build the limits into the map, or take one spec from the other with `-`."
        if not keeps_shape or map_probes.mixes(self.forward, low.shape, low.dtype):
            raise ValueError(f"{subject} is not elementwise.\n  {remedy}")
        limits = map_probes.free_limits(self.forward, self.inverse, low, high)
        if map_probes.escapes(self.forward, limits, low, high):
            raise ValueError(f"{subject} is not monotonic, or never meets the limits.\n  {remedy}")
        return limits

    def _label(self) -> str:
        name = display_name(self.forward)
        return f"mapped({name})" if name.isidentifier() else "mapped"
