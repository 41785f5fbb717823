"""`uncertainty`, and the `Uncertainty` that it returns."""

import functools
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from treefreeze._calls.tracing import ShortTraceback
from treefreeze._errors import quoted, quoted_list, warn
from treefreeze._regions.picks import flat_indices, take
from treefreeze._rules.rule import Via, element_name, governed_by
from treefreeze._specs.coerce import SpecLike
from treefreeze._split.layout import Layout
from treefreeze._split.ravel import Unravel, ravel
from treefreeze._split.split import layout_of
from treefreeze._tree.flatten import flatten
from treefreeze._tree.leaves import describe, is_traced, on_host
from treefreeze._types import PyTree
from treefreeze._uncertainty import table
from treefreeze._uncertainty.derivatives import Matrix, Vector, VectorFunction
from treefreeze._uncertainty.minimum import USE_X64, Minimum


class Uncertainty:
    """What `uncertainty` returns, all in the model's own units. Print it to see a table.

    An error is NaN for a value that is held on its bound, and infinite for one that the data do not
    determine. The covariances and correlations of such a value with others are NaN.
    """

    __module__ = "treefreeze"

    def __init__(self, minimum: Any, elements: Any, unravel: Unravel, start: Array) -> None:
        self._minimum: Minimum = minimum
        self._unravel, self._start, self._layout = unravel, start, layout_of(unravel._rest)
        picks, shapes = sorted(self._layout.changing().items()), self._layout.outline.shapes
        # By position, the row-major places of the elements that are not frozen.
        self._places = {position: flat_indices(pick, shapes[position]) for position, pick in picks}
        self._values, self._factor, self._errors = self._carried(elements)
        # A free element with no error is where its map is level, as 0 is for a square.
        free = {
            x.leaf.position: x.leaf.pick
            for x in self._layout.parameters
            if x.full_shape == shapes[x.leaf.position]
        }
        if not (minimum.squares and minimum.squares[0] == 0):
            is_level = self._among(free) & (self._errors == 0)
            self._errors[is_level] = self._factor[is_level] = np.nan
        self._warnings = [*minimum.warnings(), *self._undetermined()]

    @functools.cached_property
    def names(self) -> list[str]:
        """A label, such as `peaks[1, 0]`, for each element that is free, tied or derived."""
        outline = self._layout.outline
        return [
            element_name(outline.names[position], outline.shapes[position], place)
            for position, places in self._places.items()
            for place in places
        ]

    @functools.cached_property
    def errors(self) -> PyTree:
        """A tree like the model: 0 where frozen, and `None` for what is no parameter."""
        outline, edges = self._layout.outline, np.cumsum(list(map(len, self._places.values())))
        own = dict(zip(self._places, np.split(self._errors, edges[:-1]), strict=True))
        found = {}
        for position in self._unravel._parameters:
            errors = np.zeros(outline.shapes[position], self._start.dtype)
            errors.flat[self._places.get(position, [])] = own.get(position, 0)
            found[position] = jnp.asarray(errors)
        return outline.unflatten([found.get(outline.first(p)) for p in range(len(outline.names))])

    @functools.cached_property
    def covariance(self) -> Float[np.ndarray, "n n"]:
        """The covariance of the elements in `names`."""
        covariance = self._factor @ self._factor.T
        np.fill_diagonal(covariance, self._errors**2)
        return covariance

    @functools.cached_property
    def correlation(self) -> Float[np.ndarray, "n n"]:
        """Their correlation coefficients."""
        return self._correlation(np.arange(len(self._errors)))

    def of(self, fun: Callable[[Any], PyTree]) -> tuple[PyTree, PyTree]:
        """`(value, error)` of any JAX function of the model, such as a peak's area or a curve.

        The error is carried to first order, with all correlations. It has the shape of the value.
        """
        with ShortTraceback():
            flat = VectorFunction(fun, self._unravel, self._start)
            values, _, errors = self._carried(flat)
        leaves, treedef = jax.tree.flatten(flat.like)
        if any(map(jnp.iscomplexobj, leaves)):
            raise ValueError("The function's result is complex. Return its two parts, or its size.")
        edges = np.cumsum([leaf.size for leaf in leaves])[:-1]

        def shaped(vector: np.ndarray) -> PyTree:
            pairs = zip(np.split(vector, edges), leaves, strict=True)
            return treedef.unflatten(
                jnp.asarray(x.reshape(y.shape), self._start.dtype) for x, y in pairs
            )

        return shaped(values), shaped(errors)

    def _carried(self, fun: VectorFunction) -> tuple[Vector, Matrix, Vector]:
        """Of a function's results: their values, a factor of their covariance, and their errors."""
        values = fun(on_host(self._start))
        return values, *self._minimum.factor(values, fun.jacobian(self._minimum.point))

    def _correlation(self, chosen: np.ndarray) -> Matrix:
        with np.errstate(invalid="ignore"):
            unit = self._factor[chosen] / self._errors[chosen, None]
        return np.clip(unit @ unit.T, -1, 1)

    def _undetermined(self) -> Iterator[str]:
        flat = np.flatnonzero(np.isinf(self._errors))
        if len(flat) and not self._minimum.has_no_freedom:
            names = quoted_list((self.names[i] for i in flat), 12)
            coarse = f" Or float32 is too coarse to tell them apart. {USE_X64}"
            yield (
                f"The data do not determine {names}, whose errors are infinite: they have no "
                "effect, or make up for each other. Freeze one, or tie them."
                f"{coarse if self._minimum.is_coarse else ''}"
            )

    def _among(self, picks: Any) -> np.ndarray:
        """For each element, whether it is in these picks."""
        shapes = self._layout.outline.shapes
        return np.concatenate(
            [
                np.isin(own, flat_indices(picks.get(p, False), shapes[p]))
                for p, own in self._places.items()
            ]
        )

    def __repr__(self) -> str:
        layout, count, minimum = self._layout, len(self._errors), self._minimum
        remarks = [
            (x._label(), self._among(governed_by(x, layout.outline.shapes))) for x in layout.rules
        ]
        remarks.append(("held on its bound", np.isnan(self._errors) & minimum.is_minimum))
        remarks.append(("not determined", np.isinf(self._errors)))
        rows = [
            table.Row(name, value, error, [*{text: 0 for text, flags in remarks if flags[i]}])
            for i, name, value, error in zip(
                range(table.MOST_ROWS), self.names, self._values, self._errors, strict=False
            )
        ]
        lines = list(table.rows_text(rows))
        lines += [f"and {count - len(rows):,} more"] if count > len(rows) else []
        free = np.flatnonzero(self._among({leaf.position: leaf.free for leaf in layout.trained}))
        lines += table.correlations_text([self.names[i] for i in free], self._correlation(free))
        if minimum.squares and (freedom := minimum.squares[1]):
            reduced = minimum.squares[0] / freedom
            lines.append(f"Reduced χ² is {reduced:.4g}, with {freedom:,} degrees of freedom.")
        notes = (textwrap.fill(f"Note: {x}", 100, subsequent_indent="  ") for x in self._warnings)
        return "\n".join([*lines, *notes])


def uncertainty(
    model: PyTree,
    *,
    residuals: Callable[[Any], PyTree] | None = None,
    nll: Callable[[Any], Any] | None = None,
    absolute_sigma: bool = False,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    via: Via = (),
) -> Uncertainty:
    """The standard errors of a fitted model, from any solver, in the model's own units.

    A value on its bound is held fixed. There is a warning if the data cannot tell some elements
    apart, if the model is not at a minimum, or if float32 is too coarse for it.

    Args:
        model: The fitted model: any pytree.
        residuals: A JAX function from the model to its residuals, as an array or a tree of them.
        nll: Or else one to its negative log-likelihood, whose Hessian is then inverted.
        absolute_sigma: Whether the residuals are divided by their true standard deviations. If
            not, the errors are scaled to a reduced χ² of 1, as in SciPy's `curve_fit`.
        trainable: A spec for what was free in the fit, as in `split`.
        frozen: A spec for what to leave out of that.
        via: The rules of the fit, such as `tied`, `bounded`, `mapped` and `derived` give.

    Returns:
        An `Uncertainty`.

    Examples:
        >>> y = jnp.array([1.0, 2.0, 3.0, 6.0])
        >>> found = tfz.uncertainty({"mean": y.mean()}, residuals=lambda model: model["mean"] - y)
        >>> found
        mean  3.0 ± 1.1
        Reduced χ² is 4.667, with 3 degrees of freedom.
        >>> [round(float(x), 2) for x in found.of(lambda model: 2 * model["mean"])]
        [6.0, 2.16]
    """
    fun = nll if residuals is None else residuals
    if not callable(fun) or not (residuals is None or nll is None):
        raise TypeError("Give `uncertainty` one function of the model: `residuals=` or `nll=`.")
    with ShortTraceback():
        start, unravel = ravel(model, trainable=trainable, frozen=frozen, via=via)
        if any(map(is_traced, flatten((start, unravel))[0])):
            raise TypeError(
                "`uncertainty` reads values, so call it outside `jit`, `grad` and `vmap`."
            )
        _check_leaves(layout := layout_of(unravel._rest))
        flat = VectorFunction(fun, unravel, start)
        if residuals is None and getattr(flat.like, "shape", None) != ():
            raise TypeError(f"`nll` must give a scalar, not {describe(flat.like)}. Sum its terms.")
        kind = "nll" if residuals is None else "absolute" if absolute_sigma else "residuals"
        if not np.isfinite(values := flat(point := on_host(start).astype(float))).all():
            raise ValueError(
                f"At this model, {np.sum(~np.isfinite(values))} of the function's {len(values)} "
                "results are not finite.\n  Pass the fitted model, and leave out missing data."
            )
        dtypes = (x.dtype for x in (*layout.parameters, *jax.tree.leaves(flat.like)))
        eps = max(float(jnp.finfo(jnp.result_type(dtype, 0.0)).eps) for dtype in dtypes)
        elements = VectorFunction(functools.partial(_changing, layout), unravel, start)
        minimum = Minimum(flat, elements, unravel, point, kind, eps)
        result = Uncertainty(minimum, elements, unravel, start)
    for message in result._warnings:
        warn(message)
    return result


def _changing(layout: Layout, model: PyTree) -> list[Any]:
    """The elements of a model that are not frozen."""
    leaves = flatten(model)[0]
    return [take(pick, leaves[position]) for position, pick in sorted(layout.changing().items())]


def _check_leaves(layout: Layout) -> None:
    for leaf in layout.trained:
        if leaf.form.keeps_base:
            raise ValueError(
                f"{quoted(layout.names[leaf.position])} is under {leaf.form.kind}, whose fitted "
                "arrays the model does not hold.\n  Take `params` as the model, with "
                "lambda params: combined(fun)(params, rest) as its function."
            )
    for leaf in (*layout.trained, *layout.derivations):
        if not jnp.issubdtype(leaf.dtype, jnp.floating) or leaf.dtype.itemsize < 4:
            raise ValueError(
                f"{quoted(layout.names[leaf.position])} is {leaf.dtype}, and errors need float32 "
                "or float64.\n  Cast it, or keep the two parts of a complex number as real ones."
            )
