"""Telling `flax.serialization` of our own pytree nodes, if the user has imported it."""

import dataclasses
import functools
import sys
from typing import Any


def register_with_flax(*kinds: type) -> None:
    """Let Flax serialise these dataclasses, as dicts of the fields that are not static."""
    if flax := sys.modules.get("flax.serialization"):
        for kind in kinds:
            _register(flax, kind)


@functools.cache
def _register(flax: Any, kind: Any) -> None:
    names = [field.name for field in dataclasses.fields(kind) if not field.metadata.get("static")]

    def to_dict(node: Any) -> Any:
        return flax.to_state_dict({name: getattr(node, name) for name in names})

    def from_dict(node: Any, state: Any) -> Any:
        fields = flax.from_state_dict({name: getattr(node, name) for name in names}, state)
        return dataclasses.replace(node, **fields)

    flax.register_serialization_state(kind, to_dict, from_dict, override=True)
