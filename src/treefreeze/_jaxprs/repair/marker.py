"""Recognising a call of `nan_safe` inside a program. Its name says how many outputs it repairs."""

from jax.extend.core import JaxprEqn

from treefreeze._jaxprs.walk import function_name

_PREFIX = "treefreeze_repair_of_"


def marked_name(outputs: int) -> str:
    return f"{_PREFIX}{outputs}"


def is_repair(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "custom_jvp_call" and function_name(eqn).startswith(_PREFIX)


def repaired_outputs(eqn: JaxprEqn) -> int:
    return int(function_name(eqn).removeprefix(_PREFIX))
