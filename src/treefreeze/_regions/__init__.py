"""Sets of elements within one array, and how to read and write them."""
