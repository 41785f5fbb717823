"""Keep prints and other side effects out of the passes that only look at values."""

from typing import Any

from jax.extend.core import JaxprEqn

from treefreeze._jaxprs.walk import (
    close,
    is_plain_array,
    map_sub_jaxprs,
    sub_jaxprs,
    with_equations,
)


def has_side_effects(eqn: JaxprEqn) -> bool:
    # JAX also records the use of a named axis as an effect, but that can be repeated freely.
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def only_reports(eqn: JaxprEqn) -> bool:
    """Whether an equation is a print, a check or the like, on which no value can depend."""
    return not eqn.outvars and all(map(is_plain_array, eqn.invars))


def silence(eqn: JaxprEqn) -> JaxprEqn:
    """An equation without the prints inside it. Effects that return a value remain."""
    if not (has_side_effects(eqn) and sub_jaxprs(eqn)):
        return eqn
    quiet = map_sub_jaxprs(eqn, silence_jaxpr)
    remaining = any(body.effects for body in sub_jaxprs(quiet))
    return quiet if remaining else quiet.replace(effects=frozenset())


def silence_jaxpr(jaxpr: Any) -> Any:
    eqns = [silence(eqn) for eqn in close(jaxpr).jaxpr.eqns if not only_reports(eqn)]
    remaining = any(eqn.effects for eqn in eqns)
    return with_equations(jaxpr, eqns, effects=jaxpr.effects if remaining else frozenset())
