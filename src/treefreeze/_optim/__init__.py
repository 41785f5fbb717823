"""Optax transformations that take specs, and carrying their state to another selection."""
