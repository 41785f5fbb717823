"""The public derivative transforms: their signatures and documentation."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from treefreeze._specs.coerce import SpecLike
from treefreeze._transforms.differentiate import Grad, Hessian, Jacfwd, Jacrev, ValueAndGrad
from treefreeze._trees.flatten import PyTree

_P = ParamSpec("_P")
_T = TypeVar("_T")


@overload
def filter_grad(
    fun: Callable[_P, Any],
    *,
    has_aux: bool = False,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    holomorphic: bool = False,
) -> Callable[_P, PyTree]: ...
@overload
def filter_grad(
    *,
    has_aux: bool = False,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    holomorphic: bool = False,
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
    fun: Callable[_P, _T],
    *,
    has_aux: bool = False,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    holomorphic: bool = False,
) -> Callable[_P, tuple[_T, PyTree]]: ...
@overload
def filter_value_and_grad(
    *,
    has_aux: bool = False,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    holomorphic: bool = False,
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
def filter_jacfwd(
    fun: Callable[_P, Any],
    *,
    has_aux: bool = False,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    holomorphic: bool = False,
) -> Callable[_P, PyTree]: ...
@overload
def filter_jacfwd(
    *,
    has_aux: bool = False,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    holomorphic: bool = False,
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
def filter_jacrev(
    fun: Callable[_P, Any],
    *,
    has_aux: bool = False,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    holomorphic: bool = False,
) -> Callable[_P, PyTree]: ...
@overload
def filter_jacrev(
    *,
    has_aux: bool = False,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    holomorphic: bool = False,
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
    fun: Callable[_P, Any],
    *,
    has_aux: bool = False,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    holomorphic: bool = False,
) -> Callable[_P, PyTree]: ...
@overload
def filter_hessian(
    *,
    has_aux: bool = False,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    holomorphic: bool = False,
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
