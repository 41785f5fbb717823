"""Gradients, Jacobians and Hessians with respect to the trainable part of a model."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from treefreeze._elements.picks import TracedPick, put, take
from treefreeze._elements.region import Region
from treefreeze._specs.coerce import as_spec
from treefreeze._specs.resolve import resolve_trainable
from treefreeze._specs.spec import Spec
from treefreeze._transforms.arguments import first_by_position
from treefreeze._transforms.gradients import full_gradients, zero_outside
from treefreeze._transforms.mutation import watch
from treefreeze._transforms.wrapper import Wrapper
from treefreeze._trees.flatten import PyTree, extract, replaced
from treefreeze._trees.leaves import describe
from treefreeze._trees.outline import Outline


class _Options(NamedTuple):
    has_aux: bool
    trainable: Spec
    frozen: Spec
    holomorphic: bool


class _Problem:
    """One call of a function, as a function of its model's trainable leaves alone."""

    def __init__(self, fun: Any, options: _Options, args: Any, kwargs: Any) -> None:
        args, self._kwargs = first_by_position(fun, (args, kwargs))
        if not args:
            raise TypeError("A derivative is taken with respect to the first argument: pass one.")
        model, *self._args = args
        self._fun, self._options, self._outline = fun, options, Outline(model)
        picks = resolve_trainable(self._outline, options.trainable, options.frozen)
        self._positions = [position for position, pick in enumerate(picks) if pick is not False]
        self.picks = [picks[position] for position in self._positions]
        self.names = [self._outline.names[position] for position in self._positions]
        self.arrays = [self._outline.leaves[position] for position in self._positions]

    def __call__(self, arrays: list[Any]) -> tuple[Any, list[Any]]:
        """The function's value, and the traced leaves of its auxiliary result."""
        leaves = replaced(self._outline.leaves, self._positions, arrays)
        model = self._outline.treedef.unflatten(leaves)
        check_mutation = watch(model, "a derivative")
        result = self._fun(model, *self._args, **self._kwargs)
        value, aux = value_and_aux(result) if self._options.has_aux else (result, None)
        check_mutation(result)
        traced, self._rebuild_aux = extract(aux)
        return value, traced

    def loss(self, arrays: list[Any]) -> tuple[Any, list[Any]]:
        """The same, for a function that must return one scalar."""
        value, traced = self(arrays)
        if isinstance(value, tuple | list) and not self._options.has_aux:
            raise TypeError(
                f"The function returned a {describe(value)}, not a scalar. If it returns "
                "(value, aux), pass has_aux=True."
            )
        return value, traced

    def as_model(self, arrays: Sequence[Any]) -> PyTree:
        """The model's structure, with `arrays` at the trainable leaves and `None` elsewhere."""
        holes = [None] * len(self._outline.leaves)
        return self._outline.treedef.unflatten(replaced(holes, self._positions, arrays))

    def with_aux(self, result: Any, traced: list[Any]) -> Any:
        return (result, self._rebuild_aux(traced)) if self._options.has_aux else result

    def jacobian(self, mode: Callable[..., Any], fun: Callable[..., Any]) -> Callable[..., Any]:
        """The Jacobian of `fun`, which takes and returns what this object does."""

        def jacobian(arrays: list[Any]) -> tuple[PyTree, list[Any]]:
            # Forward mode makes one pass for each input, so it gets only the trainable elements.
            def of_packed(selected: PyTree) -> Any:
                return fun(list(map(put, self.picks, arrays, jax.tree.leaves(selected))))

            packed = self.as_model(list(map(take, self.picks, arrays)))
            options = {"has_aux": True, "holomorphic": self._options.holomorphic}
            blocks, aux = mode(of_packed, **options)(packed)
            # Each leaf of the output has a copy of the model under it.
            leaves, treedef = jax.tree.flatten(blocks)
            return treedef.unflatten(map(_unpacked, leaves, itertools.cycle(self.picks))), aux

        return jacobian


def _unpacked(block: Any, pick: TracedPick) -> Any:
    """A derivative whose last axes are packed, with the leaf's full shape in their place."""
    if not isinstance(pick, Region):
        return zero_outside(block, pick)
    spread = functools.partial(pick.put, jnp.zeros(pick.shape, block.dtype))
    for _ in range(block.ndim - len(pick.packed_shape)):
        spread = jax.vmap(spread)
    return spread(block)


def value_and_aux(
    result: Any, expected: str = "with has_aux=True, (value, aux)"
) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"The function returned {describe(result)}, not a pair: {expected}.")
    return result[0], result[1]


class _Derivative(Wrapper):
    keeps_return_type = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._solve(_Problem(self.__wrapped__, self._options, args, kwargs))

    def _solve(self, problem: _Problem) -> Any:
        raise NotImplementedError

    def _gradient(self, problem: _Problem) -> tuple[Any, list[Any], PyTree]:
        (value, aux), gradients = full_gradients(
            problem.loss,
            problem.arrays,
            problem.picks,
            problem.names,
            holomorphic=self._options.holomorphic,
        )
        return value, aux, problem.as_model(gradients)

    @classmethod
    def wrap(cls, fun: Any, has_aux: bool, trainable: Any, frozen: Any, holomorphic: bool) -> Any:
        options = _Options(has_aux, as_spec(trainable), as_spec(frozen), holomorphic)
        return functools.partial(cls, options=options) if fun is None else cls(fun, options)


class Grad(_Derivative):
    def _solve(self, problem: _Problem) -> Any:
        _, aux, gradient = self._gradient(problem)
        return problem.with_aux(gradient, aux)


class ValueAndGrad(_Derivative):
    def _solve(self, problem: _Problem) -> Any:
        value, aux, gradient = self._gradient(problem)
        return problem.with_aux(value, aux), gradient


class Jacfwd(_Derivative):
    def _solve(self, problem: _Problem) -> Any:
        return problem.with_aux(*problem.jacobian(jax.jacfwd, problem)(problem.arrays))


class Jacrev(_Derivative):
    def _solve(self, problem: _Problem) -> Any:
        return problem.with_aux(*problem.jacobian(jax.jacrev, problem)(problem.arrays))


class Hessian(_Derivative):
    def _solve(self, problem: _Problem) -> Any:
        gradient = problem.jacobian(jax.jacrev, problem)
        return problem.with_aux(*problem.jacobian(jax.jacfwd, gradient)(problem.arrays))
