"""One jitted program: a flat function of arrays, and how to rebuild its result."""

import contextvars
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from treefreeze._jit.statics import is_dynamic, picker
from treefreeze._transforms.arguments import by_name
from treefreeze._transforms.mutation import watch
from treefreeze._trees.flatten import TreeDef, flatten
from treefreeze._trees.leaves import is_too_wide
from treefreeze._trees.skeleton import Skeleton, take_out

# A program is shared by equal functions and must keep none alive, so each call passes its own.
CALLER: contextvars.ContextVar[Callable[..., Any]] = contextvars.ContextVar("CALLER")


class Donation(NamedTuple):
    first: bool
    others: bool
    quiet: bool


DONATIONS = {
    "none": Donation(first=False, others=False, quiet=False),
    "all": Donation(first=True, others=True, quiet=True),
    "all-except-first": Donation(first=False, others=True, quiet=True),
    "warn": Donation(first=True, others=True, quiet=False),
    "warn-except-first": Donation(first=False, others=True, quiet=False),
}


@jax.tree_util.register_static
class ResultDef:
    """Where each leaf of a result comes from: compiled code, the call's inputs, or the trace."""

    def __init__(
        self, treedef: TreeDef, order: list[int], constants: list[Any], moved: dict[int, int]
    ) -> None:
        """Describe a result.

        Args:
            treedef: Its structure.
            order: Each leaf's position among the inputs, the constants and the computed arrays.
            constants: The static leaves that are not inputs.
            moved: For each computed array that is just a donated input, that input's position.
        """
        self._treedef, self._pick = treedef, picker(order)
        self._constants, self._moved = constants, moved

    def unflatten(self, inputs: list[Any], computed: list[Any]) -> Any:
        for output, position in self._moved.items():
            # Donation does not consume a NumPy array, and the device's copy of it was rounded.
            if is_too_wide(inputs[position]):
                computed[output] = inputs[position]
        return self._treedef.unflatten(self._pick(inputs + self._constants + computed))


def flatten_result(
    result: Any, inputs: Sequence[Any] = (), donated: Sequence[Any] = ()
) -> tuple[list[Any], ResultDef]:
    """The arrays that compiled code must return for `result`, and all else that is in it."""
    leaves, treedef = flatten(result)
    given = {id(x): position for position, x in enumerate(inputs)}
    kept = given.keys() - set(map(id, donated))
    constants = [x for x in leaves if id(x) not in kept and not is_dynamic(x)]
    computed = [x for x in leaves if id(x) not in kept and is_dynamic(x)]
    constant, output = itertools.count(len(inputs)), itertools.count(len(inputs) + len(constants))
    order = [
        given[id(x)] if id(x) in kept else next(output if is_dynamic(x) else constant)
        for x in leaves
    ]
    moved = {i: given[id(x)] for i, x in enumerate(computed) if id(x) in given}
    return computed, ResultDef(treedef, order, constants, moved)


class Program:
    """`jax.jit` of a function of the call's arrays followed by the function's own."""

    def __init__(
        self, skeleton: Skeleton, own: int, name: str, donation: Donation, jit_kwargs: Any
    ) -> None:
        count = len(skeleton.missing)
        arguments = skeleton.treedef.children()[0].children()
        first = arguments[0].num_leaves if arguments else 0
        flags = [donation.first if p < first else donation.others for p in skeleton.missing]
        donated = [i for i, flag in enumerate(flags + [donation.others] * own) if flag]

        def flat(*arrays: Any) -> tuple[list[Any], ResultDef]:
            fun = take_out(CALLER.get(), is_dynamic)[1](arrays[count:])
            leaves = skeleton.leaves(arrays[:count])
            args, kwargs = call = skeleton.treedef.unflatten(leaves)
            check_mutation = watch({"self": fun, **by_name(fun, call)}, "filter_jit")
            result = fun(*args, **kwargs)
            check_mutation(result)
            return flatten_result(result, [*leaves, *arrays[count:]], [arrays[i] for i in donated])

        flat.__name__ = flat.__qualname__ = name
        self.jitted = jax.jit(flat, donate_argnums=donated, **jit_kwargs)
        self._donated = donated
        self._quiet = donation.quiet

    def run(self, compiled: Any, fun: Callable[..., Any], arrays: Sequence[Any]) -> Any:
        """Call `compiled`, which is `self.jitted` or one of its stages, on behalf of `fun`."""
        token = CALLER.set(fun)
        try:
            if not self._donated:
                return compiled(*arrays)
            with warnings.catch_warnings():
                if self._quiet:
                    warnings.filterwarnings("ignore", "Some donated buffers were not usable")
                return compiled(*self._without_repeats(arrays))
        finally:
            CALLER.reset(token)

    def _without_repeats(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """A buffer that is donated cannot also be another argument, so copy where it would be."""
        if len(set(map(id, arrays))) == len(arrays):
            return arrays
        arrays, donated = list(arrays), set(self._donated)
        seen = {id(array) for i, array in enumerate(arrays) if i not in donated}
        for i in self._donated:
            if id(arrays[i]) in seen and isinstance(arrays[i], jax.Array):
                arrays[i] = jnp.copy(arrays[i])
            seen.add(id(arrays[i]))
        return arrays
