"""Indexing at real-valued positions, with a derivative with respect to the position."""
