"""Specs: values that describe a part of any tree."""
