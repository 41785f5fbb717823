"""Indexing at real-valued positions, with a derivative with respect to the position."""

from treefreeze._soft.indexing import soft_add, soft_set, soft_take

__all__ = ["soft_add", "soft_set", "soft_take"]
