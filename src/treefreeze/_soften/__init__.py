"""`soften`. Importing each module of rules registers them."""

from treefreeze._soften import control, indexing, loops, reductions, roundings

__all__ = ["control", "indexing", "loops", "reductions", "roundings"]
