"""A step's compiled forms: on its own, and in a loop."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, Sharding
from jaxtyping import Array, Float

from treefreeze._trainer.bundles import Bundling
from treefreeze._trainer.placement import count_at
from treefreeze._trainer.step import Step, StepResult, with_changes
from treefreeze._tree.flatten import Skeleton
from treefreeze._types import Operands

# The most steps in one call of the loop, and so the length of its vector of losses.
MOST_STEPS = 4096


class CompiledStep:
    """A step, for one placement and one structure of batch.

    Attributes:
        once: Takes `(stored, bundling, anchors, readonly, batch)`, and gives a `StepResult`.
        has_run: Whether it has taken a step.
    """

    def __init__(
        self, step: Step, home: Sharding | None, shardings: list[Sharding] | None, batch: Skeleton
    ) -> None:
        def on_mesh() -> contextlib.AbstractContextManager[Any]:
            if isinstance(home, NamedSharding):
                return jax.sharding.use_abstract_mesh(home.mesh.abstract_mesh)
            return contextlib.nullcontext()

        def train_step(stored: list[Array], *others: Any) -> StepResult:
            with on_mesh():
                return step(batch, stored, *others)

        traced_once = jax.jit(train_step, inline=True)

        def train_steps(stored: list[Array], *others: Any) -> Any:
            with on_mesh():
                return _loop(traced_once, stored, *others)

        # Left to itself, XLA may return an array in another sharding than it came in.
        kept = shardings and StepResult(stored=shardings)
        donated = (0,) if step.options.donate else ()
        self.once = jax.jit(train_step, donate_argnums=donated, out_shardings=kept)
        self._loop = jax.jit(train_steps, donate_argnums=donated, out_shardings=(kept, None, None))
        self._home, self.has_run = home, False

    def run(
        self, arguments: tuple[Any, ...], batch: Operands | None, count: int | None
    ) -> tuple[StepResult, Float[np.ndarray, " steps"] | None]:
        """Take one step; or with no batch, `count` of them unless one is refused.

        Returns:
            The last result, and the losses if there is a `count`.
        """
        # With no batch, one program serves `step` and `fit`, so that the two agree bit for bit. But
        # JAX cannot look inside a loop for the operation that made a NaN.
        if batch is not None or jax.config.jax_debug_nans:  # pyright: ignore[reportAttributeAccessIssue]
            last = self.once(*arguments, batch or [])
            return last, None if count is None else jax.device_get(_loss(last))[None]
        last, losses, done = self._loop(*arguments, count_at(count or 1, self._home))
        if count is None:
            return last, None
        losses, done = jax.device_get((losses, done))
        return last, losses[:done]


def _loop(
    step: Any,
    stored: list[Array],
    bundling: Bundling,
    anchors: list[Array],
    readonly: list[Array],
    count: Array,
) -> tuple[StepResult, Array, Array | int]:
    like = step.eval_shape(stored, bundling, anchors, readonly, [])
    losses = jnp.zeros(MOST_STEPS, _loss(like).dtype)
    start = like._replace(stored=stored, changed={place: readonly[place] for place in like.changed})
    if like.bundling is None or _dtypes(start) != _dtypes(like):
        # The first step may change a dtype, which a loop cannot.
        last = step(stored, bundling, anchors, readonly, [])
        return last, losses.at[0].set(_loss(last)), 1

    def body(carry: Any) -> Any:
        last, losses, done = carry
        last = step(last.stored, bundling, anchors, with_changes(readonly, last.changed), [])
        return last, lax.dynamic_update_index_in_dim(losses, _loss(last), done, 0), done + 1

    start = jax.tree.map(_zeros_if_abstract, start)
    return lax.while_loop(
        lambda carry: (carry[2] < count) & ~carry[0].flags[0], body, (start, losses, jnp.uint32(0))
    )


def _loss(stepped: StepResult) -> Any:
    computed, _ = stepped.result
    return computed[0]


def _dtypes(tree: StepResult) -> list[Any]:
    return [leaf.dtype for leaf in jax.tree.leaves(tree)]


def _zeros_if_abstract(leaf: Any) -> Array:
    return jnp.zeros_like(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
