"""Everything that reads or rewrites jaxprs. No other package touches `jax.extend`."""
