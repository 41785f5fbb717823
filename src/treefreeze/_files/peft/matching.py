"""Pairing the names in an adapter with those of a model."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from treefreeze._files.peft import modules


class Prefixes(NamedTuple):
    """What the adapter's names start with and the model's do not, and the reverse.

    A checkpoint of a base model lacks the "transformer." or "model." that PyTorch puts before its
    names once it has a head.
    """

    adapter: str = ""
    model: str = ""

    def in_model(self, name: str, names: Collection[str]) -> str | None:
        """The leaf for a name of the adapter."""
        candidates = self.model + name.removeprefix(self.adapter), name
        return next((each for each in candidates if each in names), None)

    def in_adapter(self, name: str) -> str | None:
        """The adapter's name for a leaf, if it can have one."""
        return self.adapter + name.removeprefix(self.model) if name.startswith(self.model) else None


def prefixes(stored: Collection[str], names: Collection[str]) -> Prefixes:
    """The one difference by which each stored name has a leaf of its own. Otherwise none."""
    missing = [name for name in stored if name not in names and not modules.is_head(name)]
    if not missing:
        return Prefixes()
    first = missing[0]
    candidates = [Prefixes(adapter=head) for head in _heads(first)]
    candidates += [Prefixes(model=h) for name in names for h in _heads(name) if name == h + first]

    def fits(candidate: Prefixes) -> bool:
        found = [leaf for name in stored if (leaf := candidate.in_model(name, names))]
        is_whole = all(candidate.in_model(name, names) for name in missing)
        return is_whole and len(set(found)) == len(found)

    fitting = list(filter(fits, candidates))
    return fitting[0] if len(fitting) == 1 else Prefixes()


def _heads(name: str) -> Iterator[str]:
    """Each start of a name that ends in a dot, and leaves a module and its leaf."""
    parts = name.split(".")
    for end in range(1, len(parts) - 1):
        # Without a layer's number, a name would mean another layer.
        if parts[end - 1].isdecimal():
            return
        yield ".".join(parts[:end]) + "."
