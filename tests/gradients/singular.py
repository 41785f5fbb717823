"""Functions with a finite value and a non-finite `jax.grad`. Slopes are worked out by hand."""

import dataclasses
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp


@dataclasses.dataclass
class Case:
    fun: Callable
    at: np.ndarray
    operation: str
    slope: list | float | None

    def __str__(self):
        return self.fun.__name__

    @property
    def line(self):
        """The line marked as the culprit."""
        lines, first = inspect.getsourcelines(self.fun)
        return first + next(i for i, line in enumerate(lines) if line.rstrip().endswith("# here"))


DISCARDED, REACHING = [], []


def case(at, operation, slope=None):
    def register(fun):
        cases = REACHING if slope is None else DISCARDED
        cases.append(Case(fun, np.asarray(at, np.float32), operation, slope))
        return fun

    return register


@case([0, 1, np.e], "log", [0, -1, -2])
def entropy(p):
    terms = p * jnp.log(p)  # here
    return -jnp.where(p > 0, terms, 0).sum()


@case([1, 2], "div", [0, 0.125])
def rate_with_an_empty_bin(counts):
    rates = counts / jnp.array([0.0, 8.0])  # here
    return rates[1]


@case([0, 500], "exp", [0.5, 1])
def softplus_by_hand(x):
    small = jnp.log1p(jnp.exp(x))  # here
    return jnp.where(x > 20, x, small).sum()


@case([[1, 1], [1, 3]], "sqrt", [[0, -2], [0, 2]])
def total_distance(points):
    distances = jnp.linalg.norm(points[None] - points[:, None], axis=2)  # here
    return jnp.fill_diagonal(distances, 0, inplace=False).sum()


@case([1, 1], "dot_general", [6, 12])
def regression_with_missing_rows(w):
    features = jnp.array([[np.nan, 0], [1, 2]])
    predictions = features @ w  # here
    return jnp.nansum(predictions**2)


@case([-2, 0.8], "asin", [0, 1 / 0.6])
def angle_of_a_clipped_sine(s):
    s = jnp.clip(s, -1, 1)
    return jnp.arcsin(s).sum()  # here


@case([[4, 5], [1, 1]], "sub", [[0, 0], [-0.25, 0.25]])
def attention_with_a_padded_query(scores):
    scores = scores + jnp.array([[-np.inf], [0]])
    weights = jax.nn.softmax(scores)  # here
    return weights[1, 1]


@case(4, "sqrt", 0.75)
def padded_sequence(w):
    @jax.jit
    def term(length):
        return jnp.sqrt(w * length)  # here

    def step(total, length):
        return jnp.where(length > 0, total + term(length), total), None

    return lax.scan(step, 0.0, jnp.array([9.0, 0.0, 0.0]))[0]


@case([0, 9], "sqrt", [0, 1 / 6])
def floor_under_a_root(x):
    roots = jnp.sqrt(x)  # here
    return jnp.maximum(roots, 1).sum()


@case([0, 0], "sqrt", [0, 0])
def length_squared(v):
    length = jnp.linalg.norm(v)  # here
    return length * length


@case(0, "cbrt")
def root_undone(x):
    root = jnp.cbrt(x)  # here
    return root * root * root


@case([1, 2], "log", [1, 1])
def mixture_with_an_impossible_component(z):
    impossible = logsumexp(z - np.inf)  # here
    return jnp.logaddexp(z.sum(), impossible)


@case([5, 5], "sqrt")
def spread_of_equal_values(x):
    return x.std()  # here


@case([0, 4], "sqrt", [0, 0.25])
def masked_by_multiplying(x):
    roots = jnp.sqrt(x)  # here
    return (roots * jnp.array([0.0, 1.0])).sum()


@case(np.eye(2), "eigh")
def repeated_eigenvalues(matrix):
    vectors = jnp.linalg.eigh(matrix)[1]  # here
    return vectors[0, 1]
