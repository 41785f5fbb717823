"""Gradients, Jacobians and Hessians with respect to the trainable part of a model."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from treefreeze._elements.picks import TracedPick
from treefreeze._elements.region import Region
from treefreeze._specs.coerce import as_spec
from treefreeze._specs.resolve import resolve_trainable
from treefreeze._specs.spec import Spec
from treefreeze._split.rest import layout_of
from treefreeze._split.split import split_picks
from treefreeze._transforms.arguments import first_by_position
from treefreeze._transforms.combined import call_combined, log_fallbacks, unsuitable
from treefreeze._transforms.gradients import unpacked, zero_outside
from treefreeze._transforms.mutation import watch
from treefreeze._transforms.tracing import ShortTraceback, value_and_aux
from treefreeze._transforms.wrapper import Wrapper
from treefreeze._trees.flatten import PyTree, replaced
from treefreeze._trees.leaves import describe, is_staging, is_traced
from treefreeze._trees.outline import Outline
from treefreeze._trees.skeleton import take_out


class _DerivativeOptions(NamedTuple):
    has_aux: bool
    trainable: Spec
    frozen: Spec
    holomorphic: bool


class _SplitCall:
    """One call of a function, with its model split.

    Attributes:
        arrays: The leaves of `params`.
    """

    def __init__(self, fun: Any, options: _DerivativeOptions, call: Any, is_gradient: bool) -> None:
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
            log_fallbacks({outline.names[p]: unsuitable(picks[p]) for p in masked})
        params, self._rest = split_picks(
            outline,
            [pick if p in self._packed else pick is not False for p, pick in enumerate(picks)],
        )
        self.arrays = jax.tree.leaves(params)

    def _is_worth_packing(self, pick: TracedPick) -> bool:
        """If not, the whole leaf is differentiated, and the derivative is masked."""
        if isinstance(pick, bool) or is_traced(pick):
            return False
        # A Jacobian takes a pass for each element. A gradient saves only what `combined` does.
        return not self._is_gradient or (is_staging() and not unsuitable(pick))

    def __call__(self, arrays: list[Any]) -> tuple[Any, list[Any]]:
        """The function's value, and the traced leaves of its auxiliary result."""
        params = layout_of(self._rest).as_params(arrays)
        call = (self._fun, *self._args), self._kwargs
        (value, aux), _ = call_combined(self._checked, params, self._rest, *call)
        traced, self._rebuild_aux = take_out(aux, is_traced)
        return value, traced

    def _checked(self, model: PyTree, fun: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        check_mutation = watch(model, "a derivative")
        result = fun(model, *args, **kwargs)
        value, aux = value_and_aux(result) if self._options.has_aux else (result, None)
        check_mutation(result)
        if self._is_gradient and isinstance(value, tuple | list) and not self._options.has_aux:
            raise TypeError(
                f"The function returned a {describe(value)}, not a scalar. If it returns "
                "(value, aux), pass has_aux=True."
            )
        return value, aux

    def with_aux(self, result: Any, traced: list[Any]) -> Any:
        return (result, self._rebuild_aux(traced)) if self._options.has_aux else result

    def gradient(self) -> tuple[Any, list[Any], PyTree]:
        differentiate = jax.value_and_grad(
            self, has_aux=True, holomorphic=self._options.holomorphic
        )
        (value, aux), gradients = differentiate(self.arrays)
        return value, aux, self._full_shapes(self._as_model(gradients))

    def jacobian(self, mode: Callable[..., Any], fun: Callable[..., Any]) -> Callable[..., Any]:
        """The Jacobian of `fun`, which takes and returns what this object does."""

        def jacobian(arrays: list[Any]) -> tuple[PyTree, list[Any]]:
            options = {"has_aux": True, "holomorphic": self._options.holomorphic}
            blocks, aux = mode(lambda tree: fun(jax.tree.leaves(tree)), **options)(
                self._as_model(arrays)
            )
            return self._full_shapes(blocks), aux

        return jacobian

    def _as_model(self, arrays: list[Any]) -> PyTree:
        """The model's structure, with `arrays` at the trainable leaves and `None` elsewhere."""
        holes = [None] * len(self._outline.leaves)
        return self._outline.treedef.unflatten(replaced(holes, list(self._picks), arrays))

    def _full_shapes(self, derivatives: PyTree) -> PyTree:
        """For a tree in which each leaf of the output has a copy of the model under it."""

        def full(derivative: Any, position: int) -> Any:
            pick = self._picks[position]
            if position in self._packed and isinstance(pick, Region):
                return unpacked(derivative, pick, self._outline.leaves[position])
            return zero_outside(derivative, pick)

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
        options = _DerivativeOptions(has_aux, as_spec(trainable), as_spec(frozen), holomorphic)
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
