"""`soften`: learn an index in unchanged code."""

import functools
import logging
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, overload

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np

from treefreeze._calls.arguments import first_by_position
from treefreeze._calls.tracing import ShortTraceback, TracedCall, trace_call
from treefreeze._calls.wrapper import Wrapper
from treefreeze._jaxpr.dataflow import LazyRun
from treefreeze._jaxpr.walk import evaluate, has_side_effects, split_list, trace_closure
from treefreeze._regions.picks import TracedPick, as_mask
from treefreeze._soft.indexing import is_width
from treefreeze._soften.draws import UNIFORM, Noise
from treefreeze._soften.softener import Softener
from treefreeze._soften.values import Perturbed, Rounded, unwrapped
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.resolve import resolve_trainable
from treefreeze._tree import containers
from treefreeze._tree.leaves import is_traced
from treefreeze._tree.outline import Outline
from treefreeze._types import Operands, PyTree

_P = ParamSpec("_P")
_LOGGER = logging.getLogger("treefreeze")


@overload
def soften(
    fun: Callable[_P, Any],
    *,
    width: Any = None,
    threshold: Any = None,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
) -> Callable[_P, Any]: ...
@overload
def soften(
    *,
    width: Any = None,
    threshold: Any = None,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
) -> Callable[[Callable[_P, Any]], Callable[_P, Any]]: ...
def soften(
    fun: Any = None,
    *,
    width: Any = None,
    threshold: Any = None,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
) -> Any:
    """The same function, averaged over the neighbours of what it rounds, so that indices learn.

    A rounding is a cast to an integer, `floor`, `ceil`, `round`, `trunc`, `//`, `searchsorted`,
    `digitize` or `histogram`, of floats that depend on the trainable parameters in the first
    argument. It is as if noise were added to each element that is rounded. What the code then does
    to the integer is done to each neighbour exactly, and the results are averaged where floats are
    read or added at it, or summed. So `table[x.astype(int)]` interpolates between the middles of
    the cells, and a fitted `x` gives the same integer in the original code.

    What stays hard, such as `argmax`, is logged at the level INFO to the logger "treefreeze". As
    under `jax.jit`, `fun` cannot use Python's `if` or `int` on the value of an array.

    Args:
        fun: A function of any pytrees. Leave it out to get a decorator.
        width: The standard deviation of Gaussian noise, in cells, to see past local minima. Without
            it the noise is uniform in ±½. It may be traced, up to 45.
        threshold: Also soften `<`, `<=`, `>` and `>=` of such floats, by a sigmoid of this scale in
            their own units. It may be traced.
        trainable: The parameters whose roundings are softened.
        frozen: Those to leave out of `trainable`.

    Returns:
        A function with the arguments of `fun`. A softened integer or boolean comes back as floats.
        Where nothing is rounded it gives the bits of `fun`.

    Examples:
        >>> table = jnp.array([0.0, 10.0, 40.0])
        >>> read = tfz.soften(lambda x: table[x.astype(int)])
        >>> print(read(1.5), read(2.0), jax.grad(read)(2.0))
        10.0 25.0 30.0
    """
    for name, scale in ("width", width), ("threshold", threshold):
        if scale is not None and not (is_width(scale) and (is_traced(scale) or scale < np.inf)):
            raise ValueError(
                f"`{name}` must be one number that is not negative, or None, but it is {scale!r}."
            )
    options = as_spec(trainable), as_spec(frozen)
    wrap = functools.partial(Softened, options=options, scales=(width, threshold))
    return wrap if fun is None else wrap(fun)


class Softened(Wrapper):
    """Its width and threshold are children of the pytree, beside the function."""

    keeps_return_type = False

    def __init__(self, fun: Any, options: Hashable, scales: tuple[Any, Any]) -> None:
        super().__init__(fun, options)
        self._scales = scales

    def _flatten(self) -> tuple[Any, Any]:
        return (self.__wrapped__, self._scales), self._options

    def _flatten_with_keys(self) -> tuple[Any, Any]:
        children, options = super()._flatten_with_keys()
        return (*children, (jtu.GetAttrKey("_scales"), self._scales)), options

    @classmethod
    def _unflatten(cls, options: Hashable, children: Any) -> Any:
        self = super()._unflatten(options, children)
        self._scales = children[1]
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = first_by_position(self.__wrapped__, (args, kwargs))
        if not args:
            raise TypeError(
                "soften finds the trainable parameters in the first argument: pass one."
            )
        outline = Outline(args[0])
        picks = resolve_trainable(
            outline, *self._options, aliases=outline.aliases, allow_empty=True
        )
        picks = {p: x for p, x in enumerate(picks) if x is not False and p not in outline.aliases}
        leaves = {p: Perturbed(jnp.asarray(outline.leaves[p]), _mask(x)) for p, x in picks.items()}
        avals = {p: jax.typeof(leaf.array) for p, leaf in leaves.items()}
        with ShortTraceback():
            call = trace_call(
                "soften", _with_leaves, (self.__wrapped__, *args), kwargs, False, [avals]
            )
            return call.finish(_run(call, [*call.inputs, *leaves.values()], *self._scales))


def _mask(pick: TracedPick) -> np.ndarray | None:
    if pick is True or any(map(is_traced, jax.tree.leaves(pick))):
        return None
    with jax.ensure_compile_time_eval():
        return np.asarray(as_mask(pick))


def _with_leaves(
    leaves: dict[int, Any], fun: Any, model: PyTree, /, *args: Any, **kwargs: Any
) -> Any:
    """Call `fun` on the model with these leaves. What an NNX model changes goes back to it."""
    outline = Outline(model)
    own = outline.unflatten([leaves.get(outline.first(p), x) for p, x in enumerate(outline.leaves)])
    variables = containers.nnx_variables(own)
    before = list(map(containers.read_variable, variables))
    result = fun(own, *args, **kwargs)
    for variable, copy, old in zip(containers.nnx_variables(model), variables, before, strict=True):
        if (new := containers.read_variable(copy)) is not old:
            containers.write_variable(variable, new)
    return result


def _run(call: TracedCall, inputs: list[Any], width: Any, threshold: Any) -> Operands:
    def softened() -> Operands:
        own = softener.inner()
        results, changes = split_list(own.run(call.program, inputs), call.main)
        means = [own.mean(x) if isinstance(x, Rounded) else unwrapped(x) for x in results]
        return [*means, *map(own.array, changes)]  # An NNX variable keeps its dtype.

    softener = Softener(UNIFORM if width is None else Noise.gaussian(width), threshold)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        new_program, new_inputs = trace_closure(softened)
    for message in softener.findings.hard:
        _LOGGER.info("In soften, %s.", message)
    if not softener.findings.rounded:
        if not softener.findings.hard:
            _LOGGER.info("In soften, nothing that trains in the first argument is rounded.")
        return evaluate(call.program, list(map(unwrapped, inputs)))
    run = LazyRun(new_program, new_inputs)  # Most hard values are never read.
    for eqn in filter(has_side_effects, new_program.eqns):
        run.run(eqn)
    return run.values(new_program.jaxpr.outvars)
