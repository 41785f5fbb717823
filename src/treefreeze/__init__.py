"""Say once what in a JAX pytree is trainable, down to single array elements."""
