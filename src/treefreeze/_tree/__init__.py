"""What a pytree is made of: its leaves, its nodes and their names."""
