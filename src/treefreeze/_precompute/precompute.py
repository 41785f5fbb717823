"""`precompute`, and the `Precomputed` that it returns."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treefreeze._calls.arguments import Call
from treefreeze._calls.tracing import ShortTraceback
from treefreeze._calls.wrapper import Wrapper, expose_self
from treefreeze._combined.combined import StandIn, reported
from treefreeze._combined.staging import with_quantized
from treefreeze._errors import warn
from treefreeze._filters.jit import filter_jit
from treefreeze._filters.jit_cache import is_dynamic
from treefreeze._precompute.program import Batch, FlatCall, Outcome, Program
from treefreeze._regions.arrays import mesh_of_traced
from treefreeze._split.layout import Layout
from treefreeze._split.split import Rest, layout_of
from treefreeze._tree.flatten import Skeleton, flatten, hashable_key, take_out
from treefreeze._tree.leaves import NUMPY, describe, is_array, is_number, is_traced, shape_of
from treefreeze._types import Operands, PyTree

_ALONE = (
    "A Precomputed stands in for all of a function's arguments after the model. Pass them to "
    "`precompute`, and then pass it alone."
)


class Origin(NamedTuple):
    """All that is static about the call that a `Precomputed` stands for, but its function.

    Attributes:
        rest: The `Rest`, without its arrays.
        leading: How many arguments come between the model and the batch.
        batch: The arguments that it stands in for.
        signature: That of the `Program`, as is `changing`.
    """

    rest: Skeleton
    leading: int
    batch: Batch
    signature: tuple[Any, ...]
    changing: frozenset[int]


@jax.tree_util.register_pytree_node_class
class Precomputed(StandIn):
    """The frozen work of one call, which `precompute` has done. It stands in for the arguments.

    It is a pytree of arrays. So `jax.device_get` moves it to the host, and several like ones can be
    stacked for `jax.lax.scan`.
    """

    __module__ = "treefreeze"

    def __init__(self, held: Sequence[Any], fun: Any, origin: Any, stamp: Hashable = None) -> None:
        # `fun` is a `Skeleton`. A trainer's `stamp` tells its frozen values.
        self._held, self._fun, self._origin, self._stamp = held, fun, origin, stamp

    @property
    def nbytes(self) -> int:
        """How many bytes its arrays take."""
        return sum(array.size * array.dtype.itemsize for array in self._held)

    def _stamped(self, stamp: Hashable) -> "Precomputed":
        return Precomputed(self._held, self._fun, self._origin, stamp)

    def _check_function(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        """`fun`, as it was when this was made."""
        same, numbers = _as_before(self._fun, fun := expose_self(fun)), take_out(fun, is_number)[0]
        # A Python number that is traced now cannot be compared, and would be replaced by the old.
        if same is None or len(take_out(same, is_number)[0]) != len(numbers):
            own = self._fun([None] * len(self._fun.missing))
            names = [getattr(x, "__name__", type(x).__name__) for x in (own, fun)]
            other = "another function of that name" if names[0] == names[1] else names[1]
            raise ValueError(
                f"This Precomputed holds the frozen work of {names[0]}, and was given to {other}."
                "\n  Only `combined` and `Trainer` take one, with the very same function: not a "
                "new lambda or partial, nor one passed through jax.jit. Or pass the batch itself."
            )
        return same

    def _call(self, fun: Any, params: PyTree, rest: Rest, leading: Sequence[Any]) -> Any:
        (result, _), fallbacks = self._resume(fun, params, rest, leading)
        return result, fallbacks

    def _resume(self, fun: Any, params: PyTree, rest: Rest, leading: Sequence[Any]) -> Outcome:
        origin, fun = self._origin, self._check_function(fun)
        if len(leading) != origin.leading:
            raise TypeError(
                "This Precomputed stands in for the batch of a loss with `state`. Pass the state "
                "before it, as in trainer.evaluate(loss, trainer.state, precomputed)."
                if origin.leading
                else _ALONE
            )
        if (same := _as_before(origin.rest, rest)) is None:
            raise ValueError(
                "This Precomputed was made under another selection, other rules or another model."
                "\n  What is frozen may differ, so precompute the batch again."
            )
        self._check_arrays()
        layout = layout_of(same)

        def finish(layout: Layout) -> Outcome:
            call = FlatCall(layout, fun, layout.arrays_of(params), tuple(leading), origin.batch)
            program = Program(call, origin.batch.types)
            if program.signature != origin.signature:
                raise ValueError(
                    "The function does other frozen work now than when this Precomputed was made, "
                    "as after a change to a dtype, a global variable or an option of JAX.\n  "
                    "Call jax.clear_caches(), and precompute the batch again."
                )
            return program.finish(self._held)

        outcome, fallbacks = with_quantized(layout, finish)
        return outcome, reported(layout, fallbacks)

    def _check_arrays(self) -> None:
        for array, (shape, dtype, _) in zip(self._held, self._origin.signature, strict=True):
            if shape_of(array) != shape or array.dtype != dtype:
                raise ValueError(
                    f"An array of this Precomputed is {describe(array)}, and was made as "
                    f"{dtype}{list(shape)}.\n  It cannot be cut or cast, so precompute each batch "
                    "that you need. For a stack of them, use jax.lax.scan or jax.vmap."
                )

    def tree_flatten(self) -> tuple[Any, Any]:
        return self._held, (self._fun, self._origin, self._stamp)

    @classmethod
    def tree_unflatten(cls, static: Any, held: Any) -> "Precomputed":
        return cls(held, *static)

    def __repr__(self) -> str:
        return f"<Precomputed: {', '.join(map(describe, self._held)) or 'no arrays'}>"


def precompute(
    fun: Callable[..., Any], params: PyTree, rest: Any, /, *args: Any, **kwargs: Any
) -> Precomputed:
    """Run all of `fun(model, *args, **kwargs)` that depends on nothing that trains.

    That may be the frozen first layers, a reference model, or a fixed kernel's Cholesky factor.
    `combined(fun)(params, rest, precomputed)` then does only what is left, for any `params`, with
    the values and gradients that the arguments would give. Keep to one `rest`, and to one `fun` if
    that holds arrays: under `jit`, other values are not noticed. A `Trainer` does notice them.

    An NNX model's counters, prints and callbacks stay in the step. A key among the arguments is
    data, so the dropout mask that it draws is the same in every step.

    Args:
        fun: A function whose first argument is the model.
        params: The first result of `split`. Only its shapes and dtypes matter.
        rest: The second.
        *args: The other arguments of `fun`. As in `filter_jit`, arrays are traced, so like batches
            share a compilation, both here and in the step.
        **kwargs: Its keyword arguments.

    Returns:
        A `Precomputed`, to pass in place of all the arguments. It holds only what the trained part
        reads, and no cast, transposed or expanded weight.

    Examples:
        >>> def loss(model, x):
        ...     return jnp.tanh(x @ model["trunk"]).mean(0) @ model["head"]
        >>> model = {"head": jnp.ones(2), "trunk": jnp.zeros((100, 2))}
        >>> params, rest = tfz.split(model, trainable="head")
        >>> cached = tfz.precompute(loss, params, rest, jnp.ones((1000, 100)))
        >>> cached.nbytes
        8
        >>> jax.grad(tfz.combined(loss))(params, rest, cached)["head"].tolist()
        [0.0, 0.0]
    """
    if not callable(fun):
        raise TypeError("The function comes first: precompute(fun, params, rest, *args).")
    with ShortTraceback():
        return precompute_call(fun, params, rest, (), (args, kwargs))


def precompute_call(
    fun: Callable[..., Any],
    params: PyTree,
    rest: Rest,
    leading: tuple[PyTree, ...],
    call: Call,
    context: Hashable = None,
) -> Precomputed:
    """`precompute`, for `fun(model, *leading, *args)`. Another `context` has it traced again."""
    arrays, (leaves, treedef) = layout_of(rest).arrays_of(params), flatten(call)
    if precomputed_in(call):
        raise TypeError("This batch is a Precomputed already. Pass it to the step as it is.")
    # A loader may refill its NumPy arrays, and some of them are held.
    leaves = [jnp.asarray(x.copy()) if isinstance(x, NUMPY) and is_array(x) else x for x in leaves]
    args, kwargs = treedef.unflatten(leaves)
    held, origin = filter_jit(_Start(fun, context))(arrays, rest, leading, args, kwargs)
    return Precomputed(held, take_out(expose_self(fun), is_traced)[1], origin())


def precomputed_in(call: Call, leading: int = 0) -> Precomputed | None:
    """The `Precomputed` among the arguments of a call, after so many others, if there is one."""
    args, kwargs = call
    if Precomputed not in map(type, (*args, *kwargs.values())):
        return None
    if kwargs or len(args) > leading + 1 or type(args[-1]) is not Precomputed:
        raise TypeError(_ALONE)
    return args[-1]


class _Start(Wrapper):
    """The early part of a function. Its compiled code lives no longer than that function."""

    def __init__(self, fun: Any, options: Hashable = None) -> None:
        super().__init__(fun, options)
        self.__signature__, self.__annotations__ = None, {}  # Its arguments are not the function's.
        self.__name__ = "precompute"

    def __call__(self, arrays: Operands, rest: Rest, leading: Any, args: Any, kwargs: Any) -> Any:
        data, skeleton = take_out((args, kwargs), is_dynamic)
        batch = Batch(skeleton, tuple(map(jax.typeof, data)))

        def start(layout: Layout) -> tuple[Operands, Callable[[], Origin]]:
            program = Program(
                FlatCall(layout, self.__wrapped__, arrays, leading, batch), batch.types
            )
            if program.obstacle:
                warn(
                    f"Nothing is precomputed, because {program.obstacle}. Pass that value to the "
                    "custom function as an argument."
                )
            fields = len(leading), batch, program.signature, program.changing
            origin = Origin(take_out(rest, is_array)[1], *fields)
            return program.start(data), lambda: origin  # one static leaf

        with jax.sharding.use_abstract_mesh(mesh_of_traced((arrays, rest, data))):
            return with_quantized(layout_of(rest), start)


def _as_before(before: Skeleton, tree: PyTree) -> PyTree:
    """`tree`, with Python numbers where `before` has them. `None` if it is seen to differ."""
    leaves, treedef = flatten(tree)
    if treedef != before.treedef:
        return None
    olds = before.leaves([np.zeros(())] * len(before.missing))
    for i in set(range(len(olds))).difference(before.missing):
        if not (is_traced(leaves[i]) or hashable_key(olds[i]) == hashable_key(leaves[i])):
            return None
    pairs = zip(olds, leaves, strict=True)
    return treedef.unflatten(jnp.asarray(new) if is_array(old) else old for old, new in pairs)
