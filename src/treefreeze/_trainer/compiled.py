"""The compiled forms of a step: one step, and a loop of them for a loss that takes no data."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, Sharding

from treefreeze._trainer.bundles import Bundling
from treefreeze._trainer.step import Step, Stepped
from treefreeze._trees.skeleton import Skeleton

# The most steps in one call of the loop, and so the length of its vector of losses.
MOST_STEPS = 4096


class CompiledStep:
    """A step, for one structure of batch and one placement.

    Attributes:
        once: Takes `(stored, bundling, anchors, fixed, batch)`, and gives a `Stepped`.
        repeatedly: Takes a count in place of the batch. It gives the last `Stepped`, the losses,
            and how many steps it took, which is fewer if one is refused.
        has_run: Whether either has.
    """

    def __init__(self, template: Skeleton) -> None:
        self._template, self.has_run = template, False
        self.once: Any = None
        self.repeatedly: Any = None

    def build(self, step: Step, stored: list[Any], home: Sharding | None, donate: bool) -> None:
        template, mesh = self._template, jax.sharding.get_abstract_mesh()
        shardings = None
        if isinstance(home, NamedSharding):
            # Left to itself, XLA may return an array in another sharding than it came in.
            shardings = Stepped([array.sharding for array in stored], *[None] * 5)
            mesh = home.mesh.abstract_mesh

        def train_step(stored: list[Any], bundling: Bundling, *others: Any) -> Stepped:
            with jax.sharding.use_abstract_mesh(mesh):
                return step(template, shardings is None, stored, bundling, *others)

        traced_once = jax.jit(train_step, inline=True)

        def train_steps(stored: list[Any], bundling: Bundling, *others: Any) -> Any:
            with jax.sharding.use_abstract_mesh(mesh):
                return _loop(traced_once, stored, bundling, *others)

        donated = (0,) if donate else ()
        self.once = jax.jit(train_step, donate_argnums=donated, out_shardings=shardings)
        self.repeatedly = jax.jit(
            train_steps, donate_argnums=donated, out_shardings=(shardings, None, None)
        )


def with_changes(fixed: list[Any], changed: dict[int, Any]) -> list[Any]:
    return [changed.get(place, array) for place, array in enumerate(fixed)]


def _loop(
    step: Any,
    stored: list[Any],
    bundling: Bundling,
    anchors: list[Any],
    fixed: list[Any],
    count: Any,
) -> Any:
    like = step.eval_shape(stored, bundling, anchors, fixed, ())
    losses = jnp.zeros(MOST_STEPS, like.result[0][0].dtype)
    start = like._replace(stored=stored, changed={place: fixed[place] for place in like.changed})
    if like.bundling != bundling or _dtypes(start) != _dtypes(like):
        # The first step may change a dtype, which a loop cannot.
        last = step(stored, bundling, anchors, fixed, ())
        return last, losses.at[0].set(last.result[0][0]), 1

    def body(carry: Any) -> Any:
        last, losses, done = carry
        last = step(last.stored, bundling, anchors, with_changes(fixed, last.changed), ())
        return last, lax.dynamic_update_index_in_dim(losses, last.result[0][0], done, 0), done + 1

    start = jax.tree.map(_zeros_if_abstract, start)
    return lax.while_loop(
        lambda carry: (carry[2] < count) & ~carry[0].flags[0], body, (start, losses, jnp.uint32(0))
    )


def _dtypes(tree: Any) -> list[Any]:
    return [leaf.dtype for leaf in jax.tree.leaves(tree)]


def _zeros_if_abstract(leaf: Any) -> Any:
    return jnp.zeros_like(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
