"""Saving and loading parts of trees, as safetensors files. `docs/file-format.md` has the format."""
