"""What to tell someone whose gradient is NaN or zero."""

from treefreeze._jaxprs.explain.faults import Fault

_NORM = (
    "A length has no slope at zero. If you square it, write jnp.sum(x**2) instead. Otherwise use "
    "optax.safe_norm(x, 1e-12), or jnp.sqrt(jnp.sum(x**2) + 1e-12)."
)
_EMPTY_ROW = (
    "A row whose entries are all -inf has no softmax or logsumexp. Mask with a large finite number "
    "such as -1e9 instead, or leave the row out with jnp.where and wrap the loss in tfz.nan_safe."
)
_LOG = (
    "A logarithm needs a positive argument. Stay in log space (jax.nn.log_softmax, "
    "jax.nn.log_sigmoid), or keep the argument positive: jnp.log(jnp.maximum(x, 1e-12))."
)
_ROOT = (
    "A root has an infinite slope at 0, and an even root has no value below it. Cancel it by hand "
    "if a later power undoes it, or keep its argument away from 0, as in jnp.sqrt(x + 1e-12)."
)
_DIVISION = "Something is divided by zero. Keep the divisor away from it, as in a / (b + 1e-12)."
_OVERFLOW = (
    "The result overflows. Use a form that stays in range, such as jax.nn.softplus, "
    "jax.nn.sigmoid, jax.nn.softmax or jax.nn.logsumexp, or scale the input down."
)
_EDGE = (
    "The slope is infinite at 1 and -1. Keep the argument strictly inside, as in "
    "jnp.clip(x, -1 + 1e-6, 1 - 1e-6). For the angle between vectors, jnp.arctan2 is better."
)
_SPECTRUM = (
    "Vectors that belong to repeated eigenvalues or singular values have no derivative. Use the "
    "values alone (jnp.linalg.eigvalsh, jnp.linalg.svdvals), or separate them by adding a small "
    "diagonal with distinct entries."
)
_SINGULAR_MATRIX = (
    "The matrix is singular or, for cholesky, not positive definite. Add a small multiple of the "
    "identity: a + 1e-6 * jnp.eye(len(a))."
)
_GENERAL = (
    "Its value or slope is not finite for these inputs. Keep them inside the range where it is "
    "smooth, or give the expression a derivative of its own with jax.custom_jvp."
)
_GIVEN = (
    "It was handed a NaN or infinity from an argument or a constant. Replace those before they are "
    "used, as in jnp.nan_to_num(data), or drop the affected results with jnp.where and wrap the "
    "loss in tfz.nan_safe."
)

# By the JAX function that the user called or, failing that, by the operation that is to blame.
_SINGULARITIES = {
    "norm vector_norm matrix_norm": _NORM,
    "std nanstd": "Equal values have a standard deviation of 0, where it has no slope. "
    "Write jnp.sqrt(jnp.var(x) + 1e-12).",
    "softmax log_softmax logsumexp": _EMPTY_ROW,
    "log log1p log2 xlogy xlog1py": _LOG,
    "sqrt rsqrt cbrt": _ROOT,
    "pow": "A power of a base that is 0 or negative may have no slope. Keep the base positive, as "
    "in jnp.maximum(x, 1e-12) ** p, or write a whole exponent as a Python int.",
    "div rem": _DIVISION,
    "exp exp2 expm1 sinh cosh": _OVERFLOW,
    "acos asin atanh erf_inv": _EDGE,
    "atan2": "The origin has no angle. Move the point off it, as in jnp.arctan2(y, x + 1e-12).",
    "eig eigh svd": _SPECTRUM,
    "cholesky custom_linear_solve triangular_solve lu qr solve inv slogdet": _SINGULAR_MATRIX,
}

_BARRIERS = {
    "convert_element_type": "A cast to an integer has slope 0. To learn a position, keep it a "
    "float and index with tfz.soft_take, tfz.soft_set or tfz.soft_add.",
    "round floor ceil sign": "Rounding has slope 0. To keep the rounded value and pass the slope "
    "through, write x + jax.lax.stop_gradient(jnp.round(x) - x). For an index, use tfz.soft_take.",
    "argmax argmin sort top_k": "A position chosen by comparing has slope 0. Weigh the candidates "
    "with jax.nn.softmax(scores / temperature) instead.",
    "eq ne ge gt le lt le_to lt_to": "A comparison has slope 0. Replace the step a > b with a "
    "smooth one, jax.nn.sigmoid((a - b) / width). If these leaves are fixed masks, list them "
    "in frozen=.",
    "stop_gradient": "Remove the stop_gradient if these leaves should learn. If they should not, "
    "say so with frozen=.",
}
_NO_SLOPE = "It passes no derivative. Use a smooth function there, or list these leaves in frozen=."

_REPAIR = (
    "The value that causes this is discarded later, but JAX still multiplies its slope by zero, "
    "which gives NaN. Wrap the function and leave its code as it is: jax.grad(tfz.nan_safe(fun)). "
    "If it returns (value, aux), give nan_safe has_aux=True as well. "
    "Where a jnp.where switches, you get the slope of the branch taken."
)
_NO_REPAIR = (
    "tfz.nan_safe does not repair this. It ignores only what is discarded by indexing, jnp.where, "
    "maximum or clip; multiplying by a mask of zeros does not count."
)
_UNUSED = (
    "The output does not depend on these leaves. If it should, check that the function reads them "
    "from its first argument, not from an outer variable. If not, list them in frozen=."
)


def advise(fault: Fault) -> str:
    if fault.kind == "unused":
        return _UNUSED
    if fault.kind == "blocked":
        return _look_up(_BARRIERS, fault.operation) or _NO_SLOPE
    if fault.repairable:
        return _REPAIR
    names = (fault.location.inside, fault.operation)
    remedy = next(filter(None, (_look_up(_SINGULARITIES, name) for name in names)), _GENERAL)
    if fault.given and remedy is not _EMPTY_ROW:
        remedy = _GIVEN
    return f"{remedy} {_NO_REPAIR}"


def _look_up(table: dict[str, str], name: str | None) -> str | None:
    return next((text for names, text in table.items() if name in names.split()), None)
