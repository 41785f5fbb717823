"""Gradients, Jacobians and Hessians with respect to the trainable part of a model."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypedDict, TypeVar, Unpack, overload

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from treefreeze._calls.arguments import first_by_position
from treefreeze._calls.tracing import ShortTraceback, value_and_aux, watch_for_mutation
from treefreeze._calls.wrapper import Wrapper
from treefreeze._combined.combined import call_combined, log_fallbacks, why_no_saving
from treefreeze._regions.arrays import in_device_memory, in_memory_of, on_mesh_of
from treefreeze._regions.picks import TracedPick, as_mask
from treefreeze._regions.region import Region
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.resolve import resolve_trainable
from treefreeze._specs.spec import Spec
from treefreeze._split.split import layout_of, split_picks
from treefreeze._tree.flatten import replaced, take_out
from treefreeze._tree.leaves import describe, is_staging, is_traced
from treefreeze._tree.outline import Outline
from treefreeze._types import PyTree

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Keywords(TypedDict, total=False):
    """The options of every derivative transform, for their overloads."""

    has_aux: bool
    trainable: SpecLike
    frozen: SpecLike
    holomorphic: bool


@overload
def filter_grad(fun: Callable[_P, Any], **options: Unpack[_Keywords]) -> Callable[_P, PyTree]: ...
@overload
def filter_grad(
    **options: Unpack[_Keywords],
) -> Callable[[Callable[_P, Any]], Callable[_P, PyTree]]: ...
def filter_grad(
    fun: Any = None,
    *,
    has_aux: bool = False,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    holomorphic: bool = False,
) -> Any:
    """The gradient with respect to the trainable part of the first argument.

    It has the model's structure and full shapes: `None` at a leaf that is wholly frozen, and exact
    zeros at frozen elements. Frozen leaves reach `fun` as they are, so an int works in `range`.
    For complex parameters it follows JAX's convention.

    Args:
        fun: A scalar function of a model, and then of anything. Leave it out to get a decorator.
        has_aux: Whether `fun` returns `(value, aux)`, where `aux` is any tree.
        trainable: A spec for what to differentiate, among the parameters: a path pattern, a list
            of them, a predicate on leaves, a boolean mask, or a `Spec` such as `index[-8:]`.
        frozen: A spec for what to leave out of that.
        holomorphic: Whether `fun` is a holomorphic function with a complex result, as in JAX.

    Returns:
        A function with the arguments of `fun`. It gives the gradient, or `(gradient, aux)`.

    Raises:
        SelectionError: When called, if a spec does not fit the model or leaves nothing to train.

    Examples:
        >>> gradient = tfz.filter_grad(lambda p: p["c"] ** 2 * p["d"])({"c": 2.0, "d": 1})
        >>> float(gradient["c"]), gradient["d"]
        (4.0, None)
    """
    return Grad.wrap(fun, has_aux, trainable, frozen, holomorphic)


@overload
def filter_value_and_grad(
    fun: Callable[_P, _T], **options: Unpack[_Keywords]
) -> Callable[_P, tuple[_T, PyTree]]: ...
@overload
def filter_value_and_grad(
    **options: Unpack[_Keywords],
) -> Callable[[Callable[_P, _T]], Callable[_P, tuple[_T, PyTree]]]: ...
def filter_value_and_grad(
    fun: Any = None,
    *,
    has_aux: bool = False,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    holomorphic: bool = False,
) -> Any:
    """A function's value, and its gradient with respect to the trainable part of its model.

    Args:
        fun: A scalar function of a model, and then of anything. Leave it out to get a decorator.
        has_aux: Whether `fun` returns `(value, aux)`, where `aux` is any tree.
        trainable: A spec for what to differentiate, among the parameters: a path pattern, a list
            of them, a predicate on leaves, a boolean mask, or a `Spec` such as `index[-8:]`.
        frozen: A spec for what to leave out of that.
        holomorphic: Whether `fun` is a holomorphic function with a complex result, as in JAX.

    Returns:
        A function with the arguments of `fun`. It gives `(value, gradient)`, or with `has_aux`
        `((value, aux), gradient)`. The gradient is that of `filter_grad`: a tree like the model,
        `None` at frozen leaves and zero at frozen elements.

    Examples:
        >>> value, gradient = tfz.filter_value_and_grad(jnp.sum, frozen=tfz.index[0])(jnp.ones(3))
        >>> float(value), gradient.tolist()
        (3.0, [0.0, 1.0, 1.0])
    """
    return ValueAndGrad.wrap(fun, has_aux, trainable, frozen, holomorphic)


@overload
def filter_jacfwd(fun: Callable[_P, Any], **options: Unpack[_Keywords]) -> Callable[_P, PyTree]: ...
@overload
def filter_jacfwd(
    **options: Unpack[_Keywords],
) -> Callable[[Callable[_P, Any]], Callable[_P, PyTree]]: ...
def filter_jacfwd(
    fun: Any = None,
    *,
    has_aux: bool = False,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    holomorphic: bool = False,
) -> Any:
    """The Jacobian with respect to the trainable part of the first argument, in forward mode.

    Args:
        fun: A function from a model, and then anything, to arrays. Leave it out to get a decorator.
        has_aux: Whether `fun` returns `(value, aux)`, where `aux` is any tree.
        trainable: A spec for what to differentiate, among the parameters: a path pattern, a list
            of them, a predicate on leaves, a boolean mask, or a `Spec` such as `index[-8:]`.
        frozen: A spec for what to leave out of that.
        holomorphic: Whether `fun` is a holomorphic function with a complex result, as in JAX.

    Returns:
        A function with the arguments of `fun`. It gives the Jacobian, or `(jacobian, aux)`. In
        place of each output array, that has a tree like the model, whose arrays have the output's
        axes and then the leaf's. It is `None` at frozen leaves, and zero at frozen elements.

    Examples:
        >>> tfz.filter_jacfwd(jnp.cumsum, frozen=tfz.index[0])(jnp.ones(2)).tolist()
        [[0.0, 0.0], [0.0, 1.0]]
    """
    return Jacfwd.wrap(fun, has_aux, trainable, frozen, holomorphic)


@overload
def filter_jacrev(fun: Callable[_P, Any], **options: Unpack[_Keywords]) -> Callable[_P, PyTree]: ...
@overload
def filter_jacrev(
    **options: Unpack[_Keywords],
) -> Callable[[Callable[_P, Any]], Callable[_P, PyTree]]: ...
def filter_jacrev(
    fun: Any = None,
    *,
    has_aux: bool = False,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    holomorphic: bool = False,
) -> Any:
    """Like `filter_jacfwd`, in reverse mode: faster if there are fewer outputs than inputs.

    Args:
        fun: A function from a model, and then anything, to arrays. Leave it out to get a decorator.
        has_aux: Whether `fun` returns `(value, aux)`, where `aux` is any tree.
        trainable: A spec for what to differentiate, among the parameters: a path pattern, a list
            of them, a predicate on leaves, a boolean mask, or a `Spec` such as `index[-8:]`.
        frozen: A spec for what to leave out of that.
        holomorphic: Whether `fun` is a holomorphic function with a complex result, as in JAX.

    Returns:
        A function with the arguments of `fun`. It gives the Jacobian, or `(jacobian, aux)`. In
        place of each output array, that has a tree like the model, whose arrays have the output's
        axes and then the leaf's. It is `None` at frozen leaves, and zero at frozen elements.

    Examples:
        >>> tfz.filter_jacrev(jnp.cumsum, frozen=tfz.index[1])(jnp.ones(2)).tolist()
        [[1.0, 0.0], [1.0, 0.0]]
    """
    return Jacrev.wrap(fun, has_aux, trainable, frozen, holomorphic)


@overload
def filter_hessian(
    fun: Callable[_P, Any], **options: Unpack[_Keywords]
) -> Callable[_P, PyTree]: ...
@overload
def filter_hessian(
    **options: Unpack[_Keywords],
) -> Callable[[Callable[_P, Any]], Callable[_P, PyTree]]: ...
def filter_hessian(
    fun: Any = None,
    *,
    has_aux: bool = False,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    holomorphic: bool = False,
) -> Any:
    """The Hessian with respect to the trainable part of the first argument.

    To invert a Hessian, take it through `ravel`, which leaves frozen rows and columns out.

    Args:
        fun: A scalar function of a model, and then of anything. Leave it out to get a decorator.
        has_aux: Whether `fun` returns `(value, aux)`, where `aux` is any tree.
        trainable: A spec for what to differentiate, among the parameters: a path pattern, a list
            of them, a predicate on leaves, a boolean mask, or a `Spec` such as `index[-8:]`.
        frozen: A spec for what to leave out of that.
        holomorphic: Whether `fun` is a holomorphic function with a complex result, as in JAX.

    Returns:
        A function with the arguments of `fun`. It gives the Hessian, or `(hessian, aux)`: a tree
        like the model, with another in place of each trainable leaf. Each array has the axes of
        its two leaves, and is zero in the rows and columns of frozen elements.

    Examples:
        >>> tfz.filter_hessian(lambda x: x.sum() ** 2, frozen=tfz.index[0])(jnp.ones(2)).tolist()
        [[0.0, 0.0], [0.0, 2.0]]
    """
    return Hessian.wrap(fun, has_aux, trainable, frozen, holomorphic)


class _Options(NamedTuple):
    has_aux: bool
    trainable: Spec
    frozen: Spec
    holomorphic: bool


class _SplitCall:
    """One call of a function, with its model split.

    Attributes:
        arrays: The leaves of `params`.
    """

    def __init__(self, fun: Any, options: _Options, call: Any, is_gradient: bool) -> None:
        args, self._kwargs = first_by_position(fun, call)
        if not args:
            raise TypeError("A derivative is taken with respect to the first argument: pass one.")
        model, *self._args = args
        self._fun, self._options, self._is_gradient = fun, options, is_gradient
        self._outline = outline = Outline(model)
        picks: list[Any] = resolve_trainable(outline, options.trainable, options.frozen)
        self._picks = {position: pick for position, pick in enumerate(picks) if pick is not False}
        self._packed = {p for p, pick in self._picks.items() if self._is_worth_packing(pick)}
        if is_staging():
            masked = (p for p in self._picks if p not in self._packed)
            log_fallbacks({outline.names[p]: why_no_saving(picks[p]) for p in masked})
        params, self._rest = split_picks(
            outline,
            [pick if p in self._packed else pick is not False for p, pick in enumerate(picks)],
        )
        self.arrays = jax.tree.leaves(params)

    def _is_worth_packing(self, pick: TracedPick) -> bool:
        """Whether to differentiate only the picked elements, or else mask a whole gradient."""
        if isinstance(pick, bool) or is_traced(pick):
            return False
        # A Jacobian takes a pass for each element. A gradient saves only what `combined` does.
        return not self._is_gradient or (is_staging() and not why_no_saving(pick))

    def __call__(self, arrays: list[Any]) -> tuple[Any, list[Any]]:
        """The function's value, and the traced leaves of its auxiliary result."""
        params = layout_of(self._rest).as_params(arrays)
        call = (self._fun, *self._args), self._kwargs
        (value, aux), _ = call_combined(self._checked, params, self._rest, *call)
        traced, self._rebuild_aux = take_out(aux, is_traced)
        return value, traced

    def _checked(self, model: PyTree, fun: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        check_mutation = watch_for_mutation(model, "a derivative")
        result = fun(model, *args, **kwargs)
        value, aux = value_and_aux(result) if self._options.has_aux else (result, None)
        check_mutation(result)
        if self._is_gradient and isinstance(value, tuple | list) and not self._options.has_aux:
            raise TypeError(
                f"The function returned a {describe(value)}, not a scalar. If it returns "
                "(value, aux), pass has_aux=True."
            )
        return value, aux

    def with_aux(self, result: Any, traced: list[Array]) -> Any:
        return (result, self._rebuild_aux(traced)) if self._options.has_aux else result

    def gradient(self) -> tuple[ArrayLike, list[Array], PyTree]:
        differentiate = jax.value_and_grad(
            self, has_aux=True, holomorphic=self._options.holomorphic
        )
        (value, aux), gradients = differentiate(self.arrays)
        return value, aux, self._full_shapes(self._as_model(gradients))

    def jacobian(self, mode: Callable[..., Any], fun: Callable[..., Any]) -> Callable[..., Any]:
        """The Jacobian of `fun`, which takes and returns what this object does."""

        def jacobian(arrays: list[ArrayLike]) -> tuple[PyTree, list[Array]]:
            options = {"has_aux": True, "holomorphic": self._options.holomorphic}
            blocks, aux = mode(lambda tree: fun(jax.tree.leaves(tree)), **options)(
                self._as_model(arrays)
            )
            return self._full_shapes(blocks), aux

        return jacobian

    def _as_model(self, arrays: list[ArrayLike]) -> PyTree:
        """The model's structure, with `arrays` at the trainable leaves and `None` elsewhere."""
        holes = [None] * len(self._outline.leaves)
        return self._outline.treedef.unflatten(replaced(holes, list(self._picks), arrays))

    def _full_shapes(self, derivatives: PyTree) -> PyTree:
        """Give each derivative its leaf's full shape. The tree has a model for each output."""

        def full(derivative: Array, position: int) -> Array:
            pick, leaf = self._picks[position], self._outline.leaves[position]
            if pick is True:
                return derivative
            if position in self._packed and isinstance(pick, Region):
                return in_memory_of(leaf, _unpacked(derivative, pick, in_device_memory(leaf)))
            return in_memory_of(leaf, _zero_outside(in_device_memory(derivative), pick))

        leaves, treedef = jax.tree.flatten(derivatives)
        return treedef.unflatten(map(full, leaves, itertools.cycle(self._picks)))


class _Derivative(Wrapper):
    keeps_return_type = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_gradient = isinstance(self, Grad | ValueAndGrad)
        with ShortTraceback():
            return self._solve(
                _SplitCall(self.__wrapped__, self._options, (args, kwargs), is_gradient)
            )

    def _solve(self, call: _SplitCall) -> Any:
        raise NotImplementedError

    @classmethod
    def wrap(cls, fun: Any, has_aux: bool, trainable: Any, frozen: Any, holomorphic: bool) -> Any:
        options = _Options(has_aux, as_spec(trainable), as_spec(frozen), holomorphic)
        return functools.partial(cls, options=options) if fun is None else cls(fun, options)


class Grad(_Derivative):
    def _solve(self, call: _SplitCall) -> Any:
        _, aux, gradient = call.gradient()
        return call.with_aux(gradient, aux)


class ValueAndGrad(_Derivative):
    def _solve(self, call: _SplitCall) -> Any:
        value, aux, gradient = call.gradient()
        return call.with_aux(value, aux), gradient


class Jacfwd(_Derivative):
    def _solve(self, call: _SplitCall) -> Any:
        return call.with_aux(*call.jacobian(jax.jacfwd, call)(call.arrays))


class Jacrev(_Derivative):
    def _solve(self, call: _SplitCall) -> Any:
        return call.with_aux(*call.jacobian(jax.jacrev, call)(call.arrays))


class Hessian(_Derivative):
    def _solve(self, call: _SplitCall) -> Any:
        gradient = call.jacobian(jax.jacrev, call)
        return call.with_aux(*call.jacobian(jax.jacfwd, gradient)(call.arrays))


def _unpacked(derivative: Array, region: Region, leaf: Any) -> Array:
    """A derivative whose last axes are packed, with the leaf's full shape in their place."""
    spread = functools.partial(region.spread, like=leaf)
    for _ in range(derivative.ndim - len(region.packed_shape)):
        spread = jax.vmap(spread)
    with on_mesh_of(leaf):
        return spread(derivative)


def _zero_outside(derivative: Array, pick: TracedPick) -> Array:
    """Zero a derivative whose last axes are the leaf's, outside of what is picked."""
    mask = as_mask(pick)
    mask = mask.reshape((1,) * (derivative.ndim - mask.ndim) + mask.shape)
    return jnp.where(mask, derivative, jnp.zeros((), derivative.dtype))
