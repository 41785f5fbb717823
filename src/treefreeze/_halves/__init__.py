"""Splitting a tree along a selection, and changing or checking one side of it."""
