"""Function transforms: derivatives and compilation."""
