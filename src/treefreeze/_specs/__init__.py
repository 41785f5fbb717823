"""Specs, which describe a part of any tree, and the selections that they resolve to."""
