"""A model seen as its trainable values. All that trains or differentiates is built on this."""
