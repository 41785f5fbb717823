"""Go through a program, and give each operation on a composite value to its rule."""

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from treefreeze._combined.blocks import Part
from treefreeze._combined.composites import Composite, Frozen
from treefreeze._compat import bind_arguments
from treefreeze._jaxpr.primitives import PLAIN_CALLS
from treefreeze._jaxpr.source import locate
from treefreeze._jaxpr.walk import (
    ClosedJaxpr,
    atom_shape,
    bind,
    evaluate,
    is_plain_array,
    source_of,
    sub_jaxprs,
)
from treefreeze._tree.leaves import is_inexact_array, size_of

# By a primitive's name and a kind of operand. A rule is called with the rewriter, the equation and
# its operands, and returns what the primitive would, or `None` to decline.
_RULES: dict[tuple[str, type], Callable[..., Any]] = {}


def rewrites(kind: type | tuple[type, ...], *primitives: str) -> Callable[[Any], Any]:
    """Register a rule for these primitives, where an operand is of this kind."""

    def register(function: Any) -> Any:
        for each in kind if isinstance(kind, tuple) else (kind,):
            _RULES.update({(name, each): function for name in primitives})
        return function

    return register


class Rewriter:
    """Runs jaxprs on values that are arrays, `Frozen` or `Composite`.

    Attributes:
        fallbacks: For each leaf whose full array had to be built, why.
        path: The equations that enclose the jaxpr, outermost first.
    """

    def __init__(self, path: Sequence[JaxprEqn] = ()) -> None:
        self.fallbacks: dict[str, str] = {}
        self.path = path
        # Both are by `id`, and hold the value so that its `id` is not used again.
        self._moving = collections.ChainMap[int, Any]()
        self._built = collections.ChainMap[int, Any]()

    def inside(self, eqn: JaxprEqn) -> "Rewriter":
        """A rewriter for a body of `eqn`. What it notes of that trace's arrays goes with it."""
        inner = copy.copy(self)
        inner.path = [*self.path, eqn]
        if eqn.primitive.name not in PLAIN_CALLS:
            inner._moving, inner._built = self._moving.new_child(), self._built.new_child()
        return inner

    def run(self, closed: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
        return evaluate(closed, args, self._step)

    def call(self, eqn: JaxprEqn, fun: Callable[..., Any], *values: Any) -> Any:
        """`fun(*values)`, for a function of arrays that does some of the work of `eqn`."""
        bases = [x.base if isinstance(x, Composite) else x for x in values]
        avals = jax.make_jaxpr(lambda: list(map(self.array, bases)))().out_avals
        inner = copy.copy(self)
        inner.path = [*self.path, eqn]
        return inner.run(jax.make_jaxpr(fun)(*avals), values)[0]

    def moves(self, value: Any) -> bool:
        """Whether a gradient would reach a trained value through this one."""
        return bool(value.leaves) if isinstance(value, Composite) else id(value) in self._moving

    def note_moving(self, values: Iterable[Any]) -> None:
        self._moving.update({id(x): x for x in values if is_inexact_array(x)})

    def array(self, value: Any) -> Any:
        """A value as a plain array. A composite one is built once."""
        if not isinstance(value, Composite):
            return value.read() if isinstance(value, Frozen) else value
        if id(value) not in self._built:
            self._built[id(value)] = value, value.dense()
            if value.leaves:
                self.note_moving([self._built[id(value)][1]])
        return self._built[id(value)][1]

    def whole(self, eqn: JaxprEqn, value: Any, why: str = "cannot work on a part alone") -> Any:
        """A value as a plain array, with a note that `eqn` is to blame."""
        if isinstance(value, Composite):
            place = locate([*self.path, eqn])
            caller = f"{place.inside} at " if place.inside else ""
            line = f"{place.file}:{place.line}" if place.file else "an unknown line"
            for name in sorted(value.leaves):
                self.fallbacks.setdefault(name, f"`{eqn.primitive.name}`, in {caller}{line}, {why}")
        return self.array(value)

    def fall_back(self, eqn: JaxprEqn, operands: Sequence[Any], why: str) -> Any:
        """For a rule to return: the operation as it is, on whole arrays."""
        return apply(eqn, [self.whole(eqn, operand, why) for operand in operands])

    def _step(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        kinds = [type(x) for x in operands if isinstance(x, Composite)]
        kinds = kinds or [Frozen for x in operands if isinstance(x, Frozen)]
        if not kinds:
            results = bind(eqn, operands)
        elif name in PLAIN_CALLS:
            with source_of(eqn), eqn.ctx.manager:
                return self.inside(eqn).run(sub_jaxprs(eqn)[0], operands)
        else:
            results = self._by_rule(eqn, operands, _RULES.get((name, kinds[0])))
        if name != "stop_gradient" and any(map(self.moves, operands)):
            self.note_moving(results)
        return results

    def _by_rule(self, eqn: JaxprEqn, operands: list[Any], rule: Any) -> list[Any]:
        if all(0 in atom_shape(var) for var in eqn.outvars) and eqn.outvars and not eqn.effects:
            return bind(
                eqn, [self.array(x.base if isinstance(x, Composite) else x) for x in operands]
            )
        if rule and all(map(_is_ordinary, [*eqn.invars, *eqn.outvars])):
            with source_of(eqn), eqn.ctx.manager:
                results = rule(self, eqn, *operands)
            if results is not None:
                return list(results) if eqn.primitive.multiple_results else [results]
        why = "cannot work on this part alone" if rule else "always takes a whole array"
        return bind(eqn, [self.whole(eqn, operand, why) for operand in operands])


def apply(eqn: JaxprEqn, operands: Sequence[Any], **changes: Any) -> Any:
    """`bind` for use in a rule, which already runs in the equation's scope."""
    functions, params = bind_arguments(eqn.primitive, {**eqn.params, **changes})
    with eqn.ctx.manager:
        return eqn.primitive.bind(*functions, *operands, **params)


def apply_packed(eqn: JaxprEqn, operands: Sequence[Any], gives: Part, **changes: Any) -> Any:
    """Apply an equation to operands from which it will make the part `gives` of its result."""
    shardings = {
        name: gives.sharding(value)
        for name, value in eqn.params.items()
        if isinstance(value, NamedSharding)
    }
    return apply(eqn, operands, **(shardings | changes))


def _is_ordinary(atom: Any) -> bool:
    """False for offloaded arrays, symbolic shapes, and sums that are yet to be reduced."""
    if not is_plain_array(atom):
        return True
    if any(map(jax.export.is_symbolic_dim, atom.aval.shape)):
        return False
    spec = atom.aval.sharding.spec
    return atom.aval.memory_space == jax.memory.Space.Device and not (
        spec.unreduced or spec.reduced
    )


def applied_later(eqn: JaxprEqn, x: Frozen) -> Frozen:
    result = x.then(lambda array: apply(eqn, [array]))
    if eqn.primitive.name == "transpose":
        return dataclasses.replace(result, transposes=(x, eqn.params["permutation"]))
    return result


def mixed(rewriter: Rewriter, eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    """Apply an operation all of whose result depends on trained values."""
    sizes = [size_of(atom_shape(atom)) for atom in eqn.invars]
    pairs = [(x, size) for x, size in zip(operands, sizes, strict=True) if rewriter.moves(x)]
    moving = sum(
        sum(array.size for array in x.arrays) if isinstance(x, Composite) else size
        for x, size in pairs
    )
    # A bias is no larger than the activations that it meets, and they have a gradient anyway.
    if all(size <= moving for _, size in pairs):
        return apply(eqn, list(map(rewriter.array, operands)))
    return rewriter.fall_back(eqn, operands, "reads all of it")


def base_of(rewriter: Rewriter, value: Any) -> Any:
    return value.base.read() if isinstance(value, Composite) else rewriter.array(value)
