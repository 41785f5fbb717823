"""The rules of `via=`, one in each file."""
