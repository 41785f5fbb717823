"""Every transform works as a decorator, on methods and on modules, and looks like its function."""

import functools
import inspect
import typing

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from beartype import beartype
from exact import COPIES, assert_close
from flax import nnx
from jaxtyping import Array, Float, TypeCheckError, jaxtyped

import treefreeze as tfz

X = jnp.array([1.0, 2.0])
PLAIN = {
    tfz.filter_jit: jax.jit,
    tfz.filter_grad: jax.grad,
    tfz.filter_value_and_grad: jax.value_and_grad,
    tfz.filter_jacfwd: jax.jacfwd,
    tfz.filter_jacrev: jax.jacrev,
    tfz.filter_hessian: jax.hessian,
}
each_transform = pytest.mark.parametrize("transform", PLAIN)
checked = jaxtyped(typechecker=beartype)


def loss(w: Float[Array, " n"], x: Float[Array, " n"] = X) -> Float[Array, ""]:
    """A cubic."""
    return jnp.sum(w**3 * x)


@each_transform
def test_decorator_forms_agree_with_jax(transform):
    for wrapped in (transform(loss), transform()(loss)):
        assert_close(wrapped(X, x=2 * X), PLAIN[transform](loss)(X, 2 * X))


@each_transform
def test_wrapper_keeps_name_docstring_and_parameters(transform):
    direct = transform(loss)
    for wrapped in (direct, jax.tree.map(lambda leaf: leaf, direct)):
        assert (wrapped.__name__, wrapped.__doc__) == ("loss", "A cubic.")
        assert (wrapped.__module__, wrapped.__wrapped__) == (loss.__module__, loss)
        assert str(inspect.signature(loss)).startswith(str(inspect.signature(wrapped)))
    assert ("return" in typing.get_type_hints(direct)) == (transform is tfz.filter_jit)


@each_transform
@pytest.mark.parametrize(
    "stack",
    [
        lambda transform: checked(transform(loss)),
        lambda transform: transform(checked(loss)),
        lambda transform: checked(tfz.filter_jit(transform(checked(loss)))),
    ],
    ids=["outside", "inside", "both"],
)
def test_wrapper_stacks_with_jaxtyped(transform, stack):
    wrapped = stack(transform)
    assert_close(wrapped(X), PLAIN[transform](loss)(X))
    with pytest.raises(TypeCheckError):
        wrapped(X, jnp.ones(1))


@each_transform
def test_string_annotations_stack_with_jaxtyped(transform):
    def total(w: "jax.Array") -> "jax.Array":
        return w.sum()

    assert_close(checked(transform(total))(X), PLAIN[transform](total)(X))


@pytest.mark.sample(6)
@each_transform
@pytest.mark.parametrize("base", [eqx.Module, nnx.Module, object])
def test_bound_methods_and_callable_objects_are_functions_of_their_arguments(transform, base):
    class Model(base):
        x: jax.Array

        def __init__(self, x):
            self.x = x

        def __call__(self, w):
            return loss(w, self.x)

    for x in (X, 3 * X):
        model = Model(x)
        for fun in (model, model.__call__, functools.partial(Model.__call__, model)):
            assert_close(transform(fun)(X), PLAIN[transform](loss)(X, x))


@pytest.mark.parametrize("base", [eqx.Module, nnx.Module])
def test_decorated_method_traces_and_differentiates_self(base):
    traces = []

    class Model(base):
        w: jax.Array

        def __init__(self, w):
            self.w = w

        @tfz.filter_jit
        @checked
        def __call__(self, x: Float[Array, " n"]) -> Float[Array, ""]:
            """The loss."""
            traces.append(None)
            return loss(self.w, x)

        @checked
        @tfz.filter_grad(frozen=tfz.index[0])
        def gradient(self, x: Float[Array, " n"]) -> Float[Array, ""]:
            return loss(self.w, x)

    assert [Model(X)(X), Model(2 * X)(x=X), Model.__call__(Model(X), X)] == [17, 136, 17]
    assert len(traces) == 2  # by position, and by keyword
    method = Model(X).__call__
    assert (method.__doc__, list(inspect.signature(method).parameters)) == ("The loss.", ["x"])
    assert method.lower(X).compile()(X) == 17
    assert tfz.filter_jit(method)(X) == eqx.filter_jit(method)(X) == 17
    assert Model(X).gradient(X).w.tolist() == [0, 24]


def test_decorated_methods_of_a_plain_class_tell_instances_apart():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @tfz.filter_jit
        def scale(self, x):
            return self.factor * x

        @classmethod
        @tfz.filter_jit
        def halve(cls, x):
            return x / 2

        @staticmethod
        @tfz.filter_grad
        def slope(x):
            return x**2

    assert [Scaler(factor).scale(X)[0] for factor in (2, 3)] == [2, 3]
    assert (Scaler.halve(X)[1], Scaler(1).halve(X)[1], Scaler(1).slope(3.0)) == (1, 1, 6)


def test_jitted_nnx_module_sees_later_changes_to_its_parameters():
    linear = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    jitted = tfz.filter_jit(linear)
    before = jitted(X)
    linear.bias[...] += 1
    assert_close(jitted(X), before + 1)


@tfz.filter_jit
@tfz.filter_grad(frozen=tfz.index[0])
def decorated(w):
    return loss(w)


@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
def test_wrappers_can_be_copied_after_use(duplicate):
    linear = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    gradient = tfz.filter_grad(eqx.Partial(loss, x=X), frozen=tfz.index[0])
    for wrapped in (tfz.filter_jit(gradient), tfz.filter_jit(linear), tfz.filter_jit(abs)):
        expected = wrapped(X)
        assert_close(duplicate(wrapped)(X), expected)


def test_decorated_function_is_pickled_by_name():
    assert COPIES["pickle"](decorated) is decorated


@each_transform
def test_option_passed_by_position_is_explained(transform):
    with pytest.raises(TypeError, match="by keyword"):
        transform("encoder")
