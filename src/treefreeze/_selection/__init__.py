"""Selections: specs resolved against one tree."""
