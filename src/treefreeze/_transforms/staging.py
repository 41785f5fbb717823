"""One jitted program: a flat function of arrays, and the recipe that rebuilds its result."""

import contextvars
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from treefreeze._transforms.arguments import by_name
from treefreeze._transforms.mutation import watch
from treefreeze._transforms.programs import Template
from treefreeze._transforms.statics import picker
from treefreeze._trees.flatten import extract, flatten
from treefreeze._trees.leaves import is_array, is_traced

# A program is shared by equal functions and must keep none alive, so it borrows its caller's.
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
class Recipe:
    """Where each leaf of a result comes from: compiled code, the call's inputs, or the trace."""

    def __init__(self, result: Any, inputs: dict[int, int], input_count: int) -> None:
        """`inputs` maps the `id` of each input that can be handed back as it is to its position."""
        leaves, self._treedef = flatten(result)
        self._constants = [x for x in leaves if id(x) not in inputs and not _is_computed(x)]
        constants = iter(range(input_count, input_count + len(self._constants)))
        computed = iter(range(input_count + len(self._constants), input_count + len(leaves)))
        self._pick = picker(
            [
                inputs[id(x)]
                if id(x) in inputs
                else next(computed if _is_computed(x) else constants)
                for x in leaves
            ]
        )

    def cook(self, inputs: list[Any], computed: list[Any]) -> Any:
        return self._treedef.unflatten(self._pick(inputs + self._constants + computed))


def split_result(
    result: Any, inputs: Sequence[Any] = (), donated: Sequence[Any] = ()
) -> tuple[list[Any], Recipe]:
    """The arrays that compiled code must return for `result`, and the recipe for the rest."""
    gone = set(map(id, donated))
    known = {id(x): position for position, x in enumerate(inputs) if id(x) not in gone}
    computed = [x for x in flatten(result)[0] if id(x) not in known and _is_computed(x)]
    return computed, Recipe(result, known, len(inputs))


def _is_computed(leaf: Any) -> bool:
    return is_traced(leaf) or (is_array(leaf) and not isinstance(leaf, jax.ShapeDtypeStruct))


class Program:
    """`jax.jit` of a function of the call's arrays followed by the function's own."""

    def __init__(
        self, template: Template, own: int, name: str, donation: Donation, jit_kwargs: Any
    ) -> None:
        count = len(template.traced)
        arguments = template.treedef.children()[0].children()
        first = arguments[0].num_leaves if arguments else 0
        flags = [donation.first if p < first else donation.others for p in template.traced]
        donated = [i for i, flag in enumerate(flags + [donation.others] * own) if flag]

        def flat(*arrays: Any) -> tuple[list[Any], Recipe]:
            fun = extract(CALLER.get(), is_array)[1](arrays[count:])
            leaves = template.leaves(arrays[:count])
            args, kwargs = call = template.treedef.unflatten(leaves)
            check_mutation = watch({"self": fun, **by_name(fun, call)}, "filter_jit")
            result = fun(*args, **kwargs)
            check_mutation(result)
            return split_result(result, [*leaves, *arrays[count:]], [arrays[i] for i in donated])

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
