"""Optimising the selected half."""
