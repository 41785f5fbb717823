"""Optax transformations that take specs."""
