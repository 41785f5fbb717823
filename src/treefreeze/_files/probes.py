"""Telling the functions of two splits apart. A file cannot hold one, so it holds some results.

Each function runs on pseudo-random inputs, never on the model's values, so another base model gives
the same results. Files are compared by these: never change the inputs, or what is kept.
"""

import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from treefreeze._files.names import file_names
from treefreeze._files.regions import checksum_of
from treefreeze._jaxpr.atoms import atom_shape
from treefreeze._jaxpr.dataflow import LazyRun, inputs_behind
from treefreeze._jaxpr.primitives import INDEXING
from treefreeze._jaxpr.walk import any_nested, inline_calls
from treefreeze._regions.picks import packed_shape
from treefreeze._rules.codes import unexpanded
from treefreeze._rules.derived import Derivation
from treefreeze._rules.form import Site
from treefreeze._rules.rule import governed_by
from treefreeze._split.layout import Layout
from treefreeze._tree.leaves import at_least_float32, is_array, is_key, on_host, size_of
from treefreeze._types import Shape

# Most functions are defined on the first. The other two give each input both signs.
_RANGES = (0.1, 0.9), (-3.0, 3.0), (3.0, -3.0)
_LONG, _SMALL, _LARGE = 2**9, 2**12, 2**20  # elements

# Gives an input, from a name to seed it by, its shape and its dtype.
_Draw = Callable[[str, Shape, Any], Any]


class Probe(NamedTuple):
    """One function, at one leaf.

    Attributes:
        kind: The name of its rule.
        position: The leaf's position.
        run: Gives its result, and the input that this replaces, or zero.
    """

    kind: str
    position: int
    run: Callable[[_Draw], tuple[Any, Any]]


def _probes(layout: Layout) -> dict[str, Probe]:
    names, result = file_names(layout.outline), {}
    for leaf in layout.trained:
        if any(map(callable, jax.tree.leaves(leaf.form, is_leaf=callable))):
            run = _run_adapter if leaf.form.keeps_base else _run_form
            run = functools.partial(run, leaf.form, layout.sites[leaf.position])
            result[names[leaf.position]] = Probe(leaf.form.kind, leaf.position, run)
    for each in layout.derivations:
        key = f"{names[each.position]} #{checksum_of(each.pick)}"
        result[key] = Probe("derived", each.position, functools.partial(_derive, layout, each))
    return result


def record(layout: Layout) -> dict[str, list[Any]]:
    """Some results of each rule's function, on its smallest leaf and on each other small shape."""
    shapes, result = layout.outline.shapes, {}
    governed = [governed_by(rule, shapes) for rule in layout.rules]
    seen: dict[object, set[Any]] = {}
    for key, probe in sorted(_probes(layout).items(), key=lambda x: size_of(shapes[x[1].position])):
        shape, rules = shapes[probe.position], tuple(probe.position in x for x in governed)
        tried = seen.setdefault(key if probe.kind == "derived" else rules, set())
        if not tried or (shape not in tried and size_of(shape) <= _SMALL):
            tried.add(shape)
            runs = (_results(probe, ends) for ends in _RANGES)
            result[key] = [run and [float(f"{x:.8g}") for x in _summary(run[0])] for run in runs]
    return result


def unlike(layout: Layout, saved: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The kind of rule and the leaf's name, for each function that does not give what was saved."""
    probes = _probes(layout) if saved else {}
    for key, summaries in saved.items():
        if (probe := probes.get(key)) is None:  # Overlapping rules share a leaf out otherwise.
            yield "derived", key.rpartition(" #")[0]
        elif not all(map(functools.partial(_agrees, probe), _RANGES, summaries)):
            yield probe.kind, layout.names[probe.position]


def _agrees(probe: Probe, ends: tuple[float, float], saved: Sequence[float] | None) -> bool:
    if saved is None or (run := _results(probe, ends)) is None:
        return True
    (values, change), own = run, _summary(run[0])
    if len(own) != len(saved):
        return False
    # JAX lets an accelerator's logarithm err by 0.05%. What the function leaves alone is exact.
    slack = np.minimum(2e-3 * abs(values), 0.05 * abs(change)) + 1e-5 * abs(values) + 1e-30

    def is_within_slack() -> bool:
        limits = [*slack[_samples(len(slack))], *[np.linalg.norm(slack)] * 3]
        return bool(np.all(abs(own - saved) <= limits))

    # Near a jump or a pole, rounding moves a result further. So does a nudge to the inputs.
    for nudge in (1, -1, 2, -2):
        if is_within_slack():
            return True
        moved = _results(probe, ends, nudge) or run
        slack = slack + 4 * np.minimum(abs(moved[0] - values), abs(moved[1] - change))
    return is_within_slack()


def _samples(size: int) -> np.ndarray:
    count = min(size, 16)
    return np.arange(count) * (size - 1) // max(count - 1, 1)


def _summary(values: np.ndarray) -> np.ndarray:
    """A few of the values, and three weighted sums of them all."""
    weights = _uniform("weights", (len(values) + 2,), -1.0, 1.0)
    sums = [weights[i : i + len(values)] @ values for i in range(3)]
    return np.array([*values[_samples(len(values))], *sums])


def _uniform(name: str, shape: Shape, low: float, high: float) -> np.ndarray:
    # NumPy promises never to change the numbers of `RandomState`, unlike those of `Generator`.
    seed = zlib.crc32(name.encode(errors="backslashreplace"))
    return np.asarray(low + (high - low) * np.random.RandomState(seed).random_sample(shape))


def _results(
    probe: Probe, ends: tuple[float, float], nudge: int = 0
) -> tuple[np.ndarray, np.ndarray] | None:
    """A function's result and the change that it makes, as real vectors with zero for NaN.

    `None` if it refuses the inputs.
    """

    @functools.cache
    def draw(name: str, shape: Shape, dtype: DTypeLike) -> Any:
        x = _uniform(name, shape, *ends).astype(np.float32)
        if not jnp.issubdtype(dtype, jnp.inexact):
            return jnp.asarray((x > 0.5).astype(dtype))
        if nudge:
            x = x * (1 + np.sign(nudge) * _uniform(f"{name} {abs(nudge)}", shape, -1e-4, 1e-4))
        if jnp.issubdtype(dtype, jnp.complexfloating):
            x = x + 1j * _uniform(f"{name} imaginary", shape, *ends)
        return jnp.asarray(x, at_least_float32(jax.dtypes.canonicalize_dtype(dtype)))

    def as_vector(x: Any) -> np.ndarray:
        x = np.ravel(on_host(x))
        x = x.astype(complex).view(float) if np.iscomplexobj(x) else x.astype(float)
        return np.where(abs(x) < 1e100, x, 0)

    exact = jax.default_matmul_precision("highest")
    with exact, jax.debug_nans(False), jax.debug_infs(False), np.errstate(all="ignore"):
        try:
            values, given = map(as_vector, probe.run(draw))
        except Exception:
            return None
    return values, values - given if given.shape == values.shape else values


def _run_form(form: Any, site: Site, draw: _Draw) -> tuple[Any, Any]:
    arrays = [draw(x.path, packed_shape(x.pick, x.full_shape), x.dtype) for x in form.parts(site)]
    return form.values(arrays), arrays[0]


def _run_adapter(form: Any, site: Site, draw: _Draw) -> tuple[Any, Any]:
    def run(divisor: int) -> tuple[Any, Any]:
        layer, *arrays = (
            draw(name, tuple(n // divisor if n >= _LONG else n for n in shape), dtype)
            for name, shape, dtype in types
        )
        return form.apply_to_layer(layer, arrays), layer

    types = ("#layer", site.shape[form.stacked :], site.dtype), *form.types
    if math.prod(types[0][1]) > _LARGE:
        # An adapter that treats all rows alike, and all columns, shows as much on a smaller layer.
        layer, *arrays = (jax.ShapeDtypeStruct(x[1], draw("", (), x[2]).dtype) for x in types)
        if not any_nested(jax.make_jaxpr(form.apply_to_layer)(layer, arrays).eqns, _has_positions):
            with contextlib.suppress(Exception):
                return run(16)
    return run(1)


def _has_positions(eqn: Any) -> bool:
    """Whether an operation can tell one place along a long axis from another."""
    names = INDEXING - {"select_n"} | {"concatenate", "iota", "scatter-mul", "split"}
    is_long = any(n >= _LONG for atom in (*eqn.invars, *eqn.outvars) for n in atom_shape(atom))
    return is_long and eqn.primitive.name in names


def _derive(layout: Layout, derivation: Derivation, draw: _Draw) -> tuple[Any, Any]:
    outline, leaves = layout.outline, list(map(unexpanded, layout.kept))
    dtypes = {p: x.dtype for p, x in enumerate(leaves) if is_array(x) and not is_key(x)}
    dtypes |= {x.position: x.dtype for x in (*layout.trained, *layout.derivations)}
    large = [p for p in dtypes if size_of(outline.shapes[p]) > _SMALL]
    for p, name in enumerate(layout.names):
        if p in dtypes and p not in large:
            leaves[p] = draw(name, outline.shapes[p], dtypes[p])
        elif isinstance(leaves[p], float):
            leaves[p] = float(draw(name, (), np.float32))
    dtype = at_least_float32(derivation.dtype)

    def run(*arrays: Any) -> Any:
        given = dict(enumerate(leaves)) | dict(zip(large, arrays, strict=True))
        model = layout.unflatten([given[outline.first(p)] for p in given])
        return derivation._replace(dtype=dtype).values(derivation.fun(model))

    if not large:
        return run(), 0
    # Only the large leaves that the function reads are drawn.
    types = [(layout.names[p], outline.shapes[p], dtypes[p]) for p in large]
    blanks = [jax.ShapeDtypeStruct(x[1], draw("", (), x[2]).dtype) for x in types]
    program = inline_calls(jax.make_jaxpr(run)(*blanks))
    used = inputs_behind(program.jaxpr, [True])
    arrays = [draw(*x) if is_used else None for x, is_used in zip(types, used, strict=True)]
    return LazyRun(program, arrays)[program.jaxpr.outvars[0]], 0
