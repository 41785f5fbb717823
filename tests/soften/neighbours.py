"""The definition of `soften`, computed by calling the original function at each neighbour."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

TABLE = jnp.asarray(np.random.default_rng(0).normal(size=11), jnp.float32)
GRID = jnp.asarray(np.random.default_rng(1).normal(size=(7, 9)), jnp.float32)
ORDER = jnp.array([3, 0, 6, 1, 5, 2, 4])


def mean_over_cells(fun, x, width=None, middle=0.5):
    """The mean of `fun(x + noise)`, if it is constant in the cells around `integers + middle`."""
    x, total, fun = np.asarray(x, float), 0, jax.jit(fun)
    noise = stats.uniform(-0.5, 1) if width is None else stats.norm(0, width)
    radius = 1 if width is None else int(6 * width + 1)
    cells = [np.round(each - middle) + middle + np.arange(-radius, radius + 1) for each in x.flat]
    for point in itertools.product(*cells):
        distance = np.reshape(point, x.shape) - x
        if weight := np.prod(noise.cdf(distance + 0.5) - noise.cdf(distance - 0.5)):
            result = fun(jnp.reshape(jnp.array(point), x.shape))
            total = total + weight * np.asarray(result, float)
    return total


def derivative_of_mean(fun, x, width=None, middle=0.5):
    """Its derivative along a vector of ones, by central differences."""
    above, below = (mean_over_cells(fun, np.add(x, h), width, middle) for h in (1e-3, -1e-3))
    return (above - below) / 2e-3
