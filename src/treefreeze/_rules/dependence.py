"""Finding out which elements of a model a function of it depends on."""

import itertools
import math
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.atoms import aval_of, is_inexact
from treefreeze._jaxpr.dataflow import LazyRun, inputs_behind
from treefreeze._jaxpr.walk import inline_calls, trace_closure
from treefreeze._regions.arrays import moving_tangents
from treefreeze._regions.picks import Picks, as_mask
from treefreeze._tree.leaves import is_traced, on_host
from treefreeze._tree.outline import Outline
from treefreeze._types import PyTree

_COPIES = (primitives.ROUTING | primitives.RETYPINGS) - {"cumsum", "reduce_sum", "scatter-add"}


class ModelFunction:
    """A function from a model to one array, traced in the leaves that are `changing`."""

    def __init__(
        self, fun: Callable[[PyTree], Array], outline: Outline, changing: Container[int]
    ) -> None:
        leaves = {p: x for p, x in enumerate(outline.leaves) if p in changing or _is_abstract(x)}

        def run(*arrays: Array) -> list[Array]:
            given = dict(zip(leaves, arrays, strict=True))
            model = [given.get(outline.first(p), x) for p, x in enumerate(outline.leaves)]
            with moving_tangents():  # so that a copy shows as one
                return [fun(outline.unflatten(model))]

        types = (jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)) for x in leaves.values())
        closed, consts = trace_closure(run, *types)
        self._program, self._starts = inline_calls(closed), [*consts, *leaves.values()]
        self._variables = self._program.jaxpr.invars
        used = inputs_behind(self._program.jaxpr, [True])
        self._used = [i for i, is_used in enumerate(used) if is_used]
        # By position, the index of each changing leaf among the inputs that the result reads.
        inputs = enumerate(leaves, len(consts))
        self._read = {p: i for i, p in inputs if used[i] and p in changing}

    def only_copies(self, position: int) -> bool:
        """Whether the result is elements of the leaf at `position`, moved."""
        floating = (eqn for eqn in self._program.eqns if any(map(is_inexact, eqn.outvars)))
        return self._read.keys() == {position} and all(
            eqn.primitive.name in _COPIES for eqn in floating
        )

    def first_that_matters(self, picks: Picks) -> int | None:
        """The position of a leaf on whose `picks` the result is seen to depend, if any.

        A mirror reads a whole leaf and keeps half, so the program alone cannot tell. It is run
        with other values in those elements, unless it takes indices that are not yet known.
        """
        suspects = {p: i for p, i in self._read.items() if p in picks}
        unknown = {i for i in self._used if is_traced(x := self._starts[i]) or _is_abstract(x)}
        if not suspects or not all(is_inexact(self._variables[i]) for i in unknown):
            return None
        rng = np.random.default_rng(0)

        def drawn(i: int) -> Array:
            aval = aval_of(self._variables[i])
            return jnp.asarray(rng.uniform(0.1, 0.9, aval.shape), aval.dtype)

        def first(random: set[int], is_near_start: bool) -> int | None:
            inputs = {i: drawn(i) if i in random else self._start(i) for i in self._used}
            centres = {i: jnp.nan_to_num(inputs[i]) for i in suspects.values() if is_near_start}

            def redrawn(position: int, scale: float) -> dict[int, Any]:
                i = suspects[position]
                new = centres.get(i, 0) + scale * drawn(i)
                return inputs | {i: jnp.where(as_mask(picks[position]), new, inputs[i])}

            for position in suspects:
                inputs = redrawn(position, 1.0)
            before = self._result(inputs)
            for position, i in suspects.items():
                for scale in (1.0, -1.0, math.sqrt(jnp.finfo(inputs[i].dtype).max) / 64):
                    after = self._result(redrawn(position, scale))
                    if np.any((before != after) & np.isfinite(before) & np.isfinite(after)):
                        return position
            return None

        # The start may hide a dependence, as a factor of zero does, so random values are tried too.
        # Either may be outside the function's domain.
        tries = (unknown, True), (unknown, False), (unknown | set(self._read.values()), False)
        with jax.ensure_compile_time_eval(), jax.debug_nans(False), jax.debug_infs(False):
            return next((x for x in itertools.starmap(first, tries) if x is not None), None)

    def _start(self, i: int) -> Any:
        """An input as the program was traced for it: on no mesh, unless it was closed over."""
        aval, value = aval_of(self._variables[i]), self._starts[i]
        is_plain = is_inexact(self._variables[i]) and aval.sharding.mesh.empty
        return jnp.asarray(on_host(value), aval.dtype) if is_plain else value

    def _result(self, inputs: dict[int, Any]) -> np.ndarray:
        run = LazyRun(self._program, [inputs.get(i) for i in range(len(self._starts))])
        return on_host(run[self._program.jaxpr.outvars[0]])


def _is_abstract(leaf: object) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)
