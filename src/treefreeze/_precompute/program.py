"""A call as a divided program. `precompute` and the step each make it, and must agree."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from treefreeze._calls.tracing import explain_concretization
from treefreeze._combined import blocks
from treefreeze._combined.control import forwarded_inputs
from treefreeze._combined.staging import with_composites
from treefreeze._compat import trace_of
from treefreeze._jaxpr.atoms import aval_of
from treefreeze._jaxpr.derivatives import blame_stale_rule
from treefreeze._jaxpr.walk import split_list, trace_closure
from treefreeze._precompute.division import Division
from treefreeze._precompute.held import choose_held
from treefreeze._regions.region import Block
from treefreeze._split.layout import Layout
from treefreeze._split.mutation import Changes, watch
from treefreeze._tree.flatten import Skeleton, replaced, take_out
from treefreeze._tree.leaves import is_array, is_numeric, is_traced
from treefreeze._types import Operands, PyTree


class Batch(NamedTuple):
    """The arguments of a call, without their values.

    Attributes:
        skeleton: Rebuilds `(args, kwargs)`.
        types: Those of the arrays that it takes.
    """

    skeleton: Skeleton
    types: tuple[Any, ...]


# What a call gives: its result, what it changed in the model, and why leaves were built whole.
Outcome = tuple[tuple[Any, Changes], dict[str, str]]


class FlatCall:
    """`fun(model, *state, *batch)` for these `arrays` of `params`, as a function of arrays alone.

    Attributes:
        inputs: What it takes before the arrays of the batch.
        live: How many of those, from the first, may differ in each step.
        places: By position, the index among them of each frozen leaf.
        trained: The positions of the leaves that train, in whole or in part.
    """

    def __init__(
        self,
        layout: Layout,
        fun: Callable[..., Any],
        arrays: Operands,
        state: tuple[PyTree, ...],
        batch: Batch,
    ) -> None:
        self._kept, self._batch = layout.kept, batch.skeleton
        # Scattered indices are no part of a `Rest`'s structure, so a step may be given others.
        bare = layout.keeping([None] * len(layout.kept))
        indices, self._layout = take_out(bare, lambda x: isinstance(x, jax.Array))
        numbers, self._state = take_out(state, is_numeric)
        own, self._fun = take_out(fun, is_array)
        weights = {position: leaf for position, leaf in enumerate(layout.kept) if is_array(leaf)}
        groups = arrays, indices, numbers, list(weights.values()), own
        self._sizes, self.inputs = list(map(len, groups)), [x for group in groups for x in group]
        self.live = sum(self._sizes[:3])
        self.places = {position: i for i, position in enumerate(weights, self.live)}
        self.trained = layout.sites.keys()

    def __call__(self, inputs: Sequence[Any]) -> Outcome:
        arrays, indices, numbers, weights, own, data = split_list(inputs, *self._sizes)
        layout = self._layout(indices).keeping(replaced(self._kept, list(self.places), weights))

        def on_model(model: PyTree) -> tuple[Any, Changes]:
            # NNX lets a function change only the objects that were made under its own trace.
            args, kwargs = batch = self._batch(data)
            changes = watch(layout, model, batch)
            return self._fun(own)(model, *self._state(numbers), *args, **kwargs), changes()

        return with_composites(arrays, layout, on_model, (), {})


class Program:
    """A call, traced for a batch with arrays of these `types`, and divided.

    Attributes:
        changing: The positions of the frozen leaves that the call replaces, such as counters.
        obstacle: Why the call cannot be divided, if it cannot. The batch is then what is held.
        signature: For each held value, its shape, its dtype and where it comes from.
    """

    def __init__(self, call: FlatCall, types: Sequence[Any]) -> None:
        def flat(*inputs: Any) -> Operands:
            outputs, rebuild = take_out(call(inputs), is_traced)
            noted.extend([rebuild, trace_of(inputs[0])])
            return outputs

        noted: list[Any] = []
        avals = [*map(jax.typeof, call.inputs), *types]
        closed, consts = explain_concretization("precompute", lambda: trace_closure(flat, *avals))
        self._call, self._inputs, self._rebuild = call, [*consts, *call.inputs], noted[0]

        # NNX's transforms give back every leaf that they took, whether or not it has changed.
        (_, changes), _ = self._rebuild(forwarded_inputs(closed))
        places = {position: len(consts) + place for position, place in call.places.items()}
        self.changing = frozenset(
            p
            for p in (changes.leaves.keys() & places.keys()) - call.trained
            if not (isinstance(source := changes.leaves[p], int) and source == places[p])
        )

        self.obstacle = blame_stale_rule(closed, noted[1])
        if self.obstacle:
            self.signature = tuple((x.shape, x.dtype, i) for i, x in enumerate(types))
            return
        live = {*range(len(consts), len(consts) + call.live), *map(places.get, self.changing)}
        live.update(i for i, const in enumerate(consts) if is_traced(const))
        self._division = division = Division(
            closed, [i in live for i in range(len(closed.in_avals))]
        )
        data = division.closed.jaxpr.invars[len(self._inputs) :]
        self._held, self._blanks = choose_held(division, data), [None] * len(data)
        makers: dict[Any, Any] = {var: i for i, var in enumerate(data)}
        makers |= {var: eqn.primitive.name for eqn in division.early for var in eqn.outvars}
        self.signature = tuple((aval_of(x).shape, aval_of(x).dtype, makers[x]) for x in self._held)

    def start(self, data: Operands) -> Operands:
        """The values to hold for a batch."""
        if self.obstacle:
            return data
        return self._division.run_early([*self._inputs, *data], self._held)

    def finish(self, held: Sequence[Any]) -> Outcome:
        """The outcome of the call, from the values that `start` gave."""
        if self.obstacle:
            return self._call([*self._call.inputs, *held])
        known = {
            var: blocks.sharded(Block.of(aval_of(var).shape), x, var.aval)
            for var, x in zip(self._held, held, strict=True)
        }
        return self._rebuild(self._division.run_late([*self._inputs, *self._blanks], known))
