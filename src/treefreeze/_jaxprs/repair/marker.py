"""Recognising a call of `nan_safe` inside a program. Its name holds its options."""

from jax.extend.core import JaxprEqn

from treefreeze._jaxprs.walk import function_name

_PREFIX, _SUFFIX = "treefreeze_repair_of_", "_with_subgradients"


def marked_name(outputs: int, subgradient: bool) -> str:
    return f"{_PREFIX}{outputs}{_SUFFIX if subgradient else ''}"


def is_repair(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "custom_jvp_call" and function_name(eqn).startswith(_PREFIX)


def repaired_outputs(eqn: JaxprEqn) -> int:
    return int(function_name(eqn).removeprefix(_PREFIX).removesuffix(_SUFFIX))


def takes_subgradients(eqn: JaxprEqn) -> bool:
    return function_name(eqn).endswith(_SUFFIX)
