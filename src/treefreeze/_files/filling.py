"""Putting stored values in the places of leaves, for `load`, `load_peft` and `Trainer.restore`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from treefreeze._errors import quoted
from treefreeze._files import tensors
from treefreeze._regions.picks import Pick
from treefreeze._regions.region import Region
from treefreeze._tree import leaves
from treefreeze._tree.flatten import replaced

_KINDS = {bool: np.bool_, int: jnp.integer, float: jnp.floating, complex: jnp.complexfloating}


class PendingRead(NamedTuple):
    """A stored value on its way into a leaf.

    Attributes:
        name: What a message calls it.
        abstract: Its shape and dtype, or a Python number.
        read: Gives the value, cast to a floating dtype unless that is `None`.
        cast: Whether a float may be converted to the floating dtype of its leaf.
        region: Where in the leaf it belongs, if it is packed.
        only: The elements of the leaf to take from it.
    """

    name: str
    abstract: Any
    read: Callable[[np.dtype | None], Any]
    cast: bool = False
    region: Region | None = None
    only: Pick = True

    @classmethod
    def of(cls, name: str, value: Any, *, cast: bool = False) -> "PendingRead":
        """For a value that is already in memory."""
        return cls(name, value, lambda to: value if to is None else tensors.cast(value, to), cast)


# By the position of their leaf. Several names can lead to one, as those of a shared variable do.
Reads = Mapping[int, Sequence[PendingRead]]


def fill(
    likes: Sequence[Any],
    reads: Reads,
    heading: str,
    advice: Callable[[list[tuple[int, PendingRead]]], list[str]],
    problems: Sequence[str] = (),
) -> list[Any]:
    """Leaves with stored values put in. Nothing is read until all of them are known to fit.

    Args:
        likes: The leaves. Each gives its sort, its devices and any elements that are not read.
        reads: What goes into them.
        heading: The first line of the error.
        advice: Gives its last lines, from the position and the read of each misfit.
        problems: Lines about what else is wrong.

    Raises:
        ValueError: There is a problem or a misfit.
    """
    positions = sorted(reads)  # Several processes must place their leaves in the same order.
    found = [(p, read, _why_not(read, likes[p])) for p in positions for read in reads[p]]
    lines = [f"{quoted(read.name)}: {reason}." for _, read, reason in found if reason]
    if lines or problems:
        remedies = advice([(position, read) for position, read, reason in found if reason])
        raise does_not_fit(heading, [*problems, *first_lines(lines), *remedies])
    filled = [_filled(likes[position], reads[position], lines) for position in positions]
    if lines:
        raise does_not_fit(heading, lines)
    return replaced(likes, positions, filled)


def does_not_fit(heading: str, lines: Sequence[str]) -> ValueError:
    return ValueError("\n  ".join([heading, *lines]))


def first_lines(lines: list[str], limit: int = 10) -> list[str]:
    more = [f"And {len(lines) - limit:,} more like these."] if len(lines) > limit else []
    return [*lines[:limit], *more]


def _cast_to(read: PendingRead, like: Any) -> np.dtype | None:
    is_cast = read.cast and tensors.can_cast(read.abstract, like)
    return tensors.native(like.dtype) if is_cast else None


def _why_not(read: PendingRead, like: Any) -> str | None:
    value, like = read.abstract, tensors.unwrapped(like)
    if (dtype := _cast_to(read, like)) is not None:
        value = jax.ShapeDtypeStruct(value.shape, dtype)
    lacks_the_rest = read.only is not True and isinstance(like, jax.ShapeDtypeStruct)
    otherwise = "`only` takes part of it, but it is abstract" if lacks_the_rest else None
    return misfit(value, like, read.region) or otherwise


def _filled(leaf: Any, reads: Sequence[PendingRead], problems: list[str]) -> Any:
    """The leaf with its reads put in. What goes wrong is added to `problems`."""

    def put(read: PendingRead, into: Any) -> Any:
        value, region = read.read(_cast_to(read, into)), read.region
        if isinstance(read.only, Region):
            value = read.only.take(place(value, into, region) if region else value)
            value, region = (value if leaves.is_key(value) else leaves.on_host(value)), read.only
        # A transfer that is still queued would keep its tensor on the host.
        return value if value is into else jax.block_until_ready(place(value, into, region))

    def encoded(leaf: Any) -> bytes:
        return tensors.encode(leaf)[0].tobytes()

    leaf, distinct = tensors.unwrapped(leaf), list({read.read: read for read in reads}.values())
    for read in distinct:
        try:
            leaf = put(read, leaf)
        except OverflowError as error:
            problems.append(f"{quoted(read.name)}: {error}. Give that leaf a wider dtype.")
            return leaf
    if any(encoded(put(read, leaf)) != encoded(leaf) for read in distinct[:-1]):
        both_names = " and ".join(quoted(read.name) for read in reads)
        problems.append(f"{both_names} are one leaf in the tree, but differ in the file.")
    return leaf


def misfit(value: Any, like: Any, region: Region | None = None) -> str | None:
    """A clause on why `value` cannot replace `like`, or a region of it. `None` if it can."""
    stored = leaves.describe(value)
    if region:
        stored = f"part of {value.dtype}{list(region.shape)}"
    problem = f"the file has {stored}, the tree has {leaves.describe(like)}"
    if leaves.shape_of(like) != (region.shape if region else leaves.shape_of(value)):
        return problem
    if leaves.is_number(value) or leaves.is_number(like):
        # `jit` and training turn Python numbers into arrays, so either may stand for the other.
        return None if _kind(value) is _kind(like) and _in_range(value, like) else problem
    if value.dtype != tensors.native(like.dtype):
        return problem
    if region and isinstance(like, jax.ShapeDtypeStruct):
        return f"the file has only {stored}, and the tree's leaf is abstract: it lacks the rest"
    return None


def place(value: Any, like: Any, region: Region | None = None) -> Any:
    """`value` as the same sort of leaf as `like`, and on its devices.

    With a region, `value` is packed, and the other elements are those of `like`.

    Raises:
        ValueError: The shape or dtype is wrong. The text is `misfit`'s clause.
    """
    if problem := misfit(value, like, region):
        raise ValueError(problem)
    if leaves.is_number(like):
        return type(like)(value if leaves.is_number(value) else value.item())
    if not leaves.is_key(like):
        value = np.asarray(leaves.on_host(value), like.dtype)
    if region:
        value = region.put(like, value)
    if isinstance(like, leaves.NUMPY):
        return value[()] if isinstance(like, np.generic) else value
    if leaves.is_too_wide(value):  # an abstract float64 leaf, which JAX would round
        return value
    if getattr(like, "weak_type", False) and not region:
        # A scatter keeps its operand's weak type, and JAX has no other public way to set one.
        weak = jnp.full(like.shape, _kind(like)())
        value = weak.at[...].set(value) if weak.dtype == like.dtype else value
    return leaves.on_devices(value, _sharding_of(like))


def _kind(value: Any) -> Any:
    """The Python type of a leaf's elements."""
    if leaves.is_number(value):
        return next(kind for kind in _KINDS if isinstance(value, kind))
    return next((k for k, dtype in _KINDS.items() if jnp.issubdtype(value.dtype, dtype)), None)


def _in_range(value: Any, like: Any) -> bool:
    """Whether a number can take the dtype of `like` with no more change than rounding."""
    if leaves.is_number(like) or not leaves.is_number(value) or isinstance(value, bool):
        return True
    if isinstance(value, int):
        return jnp.iinfo(like.dtype).min <= value <= jnp.iinfo(like.dtype).max
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(np.isfinite(np.asarray(value, like.dtype)) == np.isfinite(value))


def _sharding_of(like: Any) -> Sharding | None:
    # An array that JAX placed by default must stay free to join others on any device.
    if leaves.is_traced(like) or (isinstance(like, jax.Array) and not like.committed):
        return None
    sharding = like.sharding
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        mesh = jax.sharding.get_mesh()  # `eval_shape` records axes, but no devices
        return None if mesh.empty else NamedSharding(mesh, sharding.spec)
    return sharding
