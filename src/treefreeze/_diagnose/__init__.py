"""`diagnose`: finding the operations that make a gradient non-finite, or stop it."""
