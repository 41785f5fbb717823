"""These tests compile many programs and run each once, so optimising them is time lost."""

import functools

import jax

jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
