"""Function transforms: `combined`, the derivatives and `nan_safe`."""
