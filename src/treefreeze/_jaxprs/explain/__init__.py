"""Find the operations that make a gradient non-finite, or keep it from flowing."""
