"""What to tell someone whose gradient is NaN or zero.

Code stands in backticks, and a test runs each piece of it. None may clip an argument: that makes a
gradient finite by making it zero.
"""

from treefreeze._diagnose.faults import Fault

_SQUARED = "For a squared length, write `jnp.sum(x**2)`."
_NORM = (
    f"A length has no slope at zero. {_SQUARED} Otherwise round off its tip, with "
    "`jnp.sqrt(jnp.sum(x**2) + 1e-12)`."
)
_SPREAD = (
    "Equal values have a standard deviation of 0, where it has no slope. Round off its tip, with "
    "`jnp.sqrt(jnp.var(x) + 1e-12)`."
)
_EMPTY_ROW = (
    "A row whose entries are all -inf has no softmax or logsumexp. Mask with a large finite number "
    "instead, as in `jnp.where(mask, x, -1e9)`."
)
_LOG = (
    "A logarithm needs a positive argument. Stay in log space, with `jax.nn.log_softmax(x)` or "
    "`jax.nn.log_sigmoid(x)`, or move an argument of 0 off it: `jnp.log(x + 1e-12)`."
)
_ROOT = (
    "A root has an infinite slope at 0, and an even root has no value below it. Cancel it by hand "
    "if a later power undoes it, or move its argument off 0, as in `jnp.sqrt(x + 1e-12)`."
)
_POWER = (
    "A power of a base that is 0 or negative may have no slope. Write a whole exponent as a Python "
    "int, or move a base of 0 off it, as in `(x + 1e-12) ** p`."
)
_SERIES = "`jnp.where(x == 0, 1 + x / 2, jnp.expm1(x) / jnp.where(x == 0, 1, x))`"
_DIVISION = (
    "Something is divided by zero. Keep the divisor away from it, as in `a / (x + 1e-12)`. That "
    f"would be wrong for 0 / 0, which needs its Taylor series, as in {_SERIES}."
)
_OVERFLOW = (
    "The result overflows. Use a form that stays in range, such as `jax.nn.softplus(x)`, "
    "`jax.nn.sigmoid(x)` or `jax.nn.logsumexp(x)`, or scale the input down."
)
_EDGE = (
    "The slope is infinite at 1 and -1. Keep the argument strictly inside, as in "
    "`jnp.arccos(x * (1 - 1e-6))`."
)
_ORIGIN = "The origin has no angle. Move the point off it, as in `jnp.arctan2(y, x + 1e-12)`."
_SPECTRUM = (
    "Vectors that belong to repeated eigenvalues or singular values have no derivative. Use the "
    "values alone, from `jnp.linalg.eigvalsh(x)` or `jnp.linalg.svdvals(x)`, or separate them: "
    "`x + jnp.diag(jnp.linspace(0, 1e-3, len(x)))`."
)
_SINGULAR_MATRIX = (
    "The matrix is singular or, for cholesky, not positive definite. Add a small multiple of the "
    "identity: `x + 1e-6 * jnp.eye(len(x))`."
)
_GENERAL = (
    "Its value or slope is not finite for these inputs. Keep them inside the range where it is "
    "smooth, or give the expression a derivative of its own with jax.custom_jvp."
)
_GIVEN = (
    "It was handed a NaN or infinity from an argument or a constant. Replace those before they are "
    "used and leave out their results, as in "
    "`jnp.where(jnp.isfinite(data), x - jnp.nan_to_num(data), 0)`."
)
_ONLY_COMPILED = (
    "No one operation is to blame. The gradient is finite when they run one at a time, so it "
    "depends on rounding: look for a root or a logarithm of a difference that should be 0."
)

# By the JAX function that the user called or, failing that, by the operation that is to blame.
_SINGULARITIES = {
    "norm vector_norm matrix_norm": _NORM,
    "std nanstd": _SPREAD,
    "softmax log_softmax logsumexp": _EMPTY_ROW,
    "log log1p log2 xlogy xlog1py": _LOG,
    "sqrt rsqrt cbrt": _ROOT,
    "pow": _POWER,
    "div rem": _DIVISION,
    "exp exp2 expm1 sinh cosh": _OVERFLOW,
    "acos asin atanh erf_inv": _EDGE,
    "atan2": _ORIGIN,
    "eig eigh svd": _SPECTRUM,
    "cholesky custom_linear_solve linear_solve triangular_solve lu qr solve inv slogdet": (
        _SINGULAR_MATRIX
    ),
}

_SOFTJAX = "The softjax library has soft versions of sort, argmax and top_k."
_SOFTEN = (
    "Wrap the loss in treefreeze.soften, as in `jax.grad(tfz.soften(fun))`, which averages over "
    "the neighbouring integers and needs no other change to the code."
)
_STEP = "`jax.nn.sigmoid((x - b) / width)`"
_BARRIERS = {
    "rounding": f"{_SOFTEN} A rounding has slope 0. To keep its exact value and pass the slope "
    "straight through, write `x + jax.lax.stop_gradient(jnp.round(x) - x)`. To index with a float "
    "yourself, use `tfz.soft_take(array, x)`, tfz.soft_set or tfz.soft_add. If the loss is "
    'softened already, the "treefreeze" logger says at level INFO why this stays hard.',
    "comparison": "Wrap the loss in treefreeze.soften with a threshold, as in "
    "`jax.grad(tfz.soften(fun, threshold=width))`. A comparison has slope 0, and that turns x > b "
    f"into {_STEP}. If these leaves are fixed masks, list them in frozen=.",
    "trip count": "This decides a loop's trip count, which has slope 0. Run a fixed number of "
    f"steps, and weigh the effect of each by a smooth gate such as {_STEP}.",
}
_OTHER_BARRIERS = {
    "sign": "A sign has slope 0. Replace it with a smooth one, `jnp.tanh(x / width)`.",
    "argmax argmin sort top_k approx_top_k": "A position chosen by comparing has slope 0. Weigh "
    f"the candidates with `jax.nn.softmax(x / temperature)` instead. {_SOFTJAX}",
    "eq ne ge gt le lt le_to lt_to": "A comparison has slope 0. Replace the step x > b with a "
    f"smooth one, {_STEP}. If these leaves are fixed masks, list them in frozen=.",
    "stop_gradient": "Remove the stop_gradient if these leaves should learn. If they should not, "
    "say so with frozen=.",
}
_ROUNDED = f"{_SOFTEN} If only the smooth part is meant to be learnt, ignore this."
_NO_DERIVATIVE = (
    "It passes no derivative. Use a smooth function there, or list these leaves in frozen=."
)

_REPAIR = (
    "The value that causes this makes no difference to the slope, but JAX multiplies it by zero, "
    "which gives NaN. Leave the code as it is, and write `jax.grad(tfz.nan_safe(fun))`. If the "
    "function returns (value, aux), give nan_safe has_aux=True as well."
)
_KINK = "Or take slope 0 at the tip, with `jax.grad(tfz.nan_safe(fun, subgradient=True))`."
_WRAP_INSIDE = (
    "This is inside a solver or a loop, where a tfz.nan_safe around the whole loss does not help. "
    "If the bad value is discarded, as by a jnp.where, wrap the residual, vector field or step "
    "itself: give the solver `tfz.nan_safe(f)`. Or guard the argument by hand: "
    "`jnp.where(ok, f(jnp.where(ok, x, 0.5)), 0)`."
)
_NO_REPAIR = "tfz.nan_safe does not repair this."
_WRONG_GRADIENT = (
    "tfz.nan_safe makes this gradient finite, but the branch taken here has the wrong slope: "
    "nearby points on both sides agree on another. Give the branch of the jnp.where the linear "
    f"term of its Taylor series, as in {_SERIES}. For a rotation by a vector x, the branch is "
    "`jnp.eye(3) + jnp.cross(jnp.eye(3), x)`. Then use tfz.nan_safe."
)
_UNUSED = (
    "The output does not depend on these leaves. If it should, check that the function reads them "
    "from its first argument, not from an outer variable. If not, list them in frozen=."
)


def advise(fault: Fault) -> str:
    if fault.kind == "unused":
        return _UNUSED
    if fault.kind == "rounded":
        return _ROUNDED
    if fault.barrier:
        other = _look_up(_OTHER_BARRIERS, fault.operation) or _NO_DERIVATIVE
        # `soften` leaves equality alone, and the comparisons inside JAX's own functions.
        is_hard = fault.location.inside or fault.operation in ("eq", "ne")
        if fault.barrier == "comparison" and is_hard:
            return other
        return _BARRIERS.get(fault.barrier, other)
    if fault.wrong_gradient:
        return _WRONG_GRADIENT
    names = (fault.location.inside, fault.operation)
    remedy = next(filter(None, (_look_up(_SINGULARITIES, name) for name in names)), _GENERAL)
    if fault.repairable:
        return f"{_REPAIR} {_SQUARED}" if remedy is _NORM else _REPAIR
    if fault.kink:
        return f"{_SPREAD if remedy is _SPREAD else _NORM} {_KINK}"
    if fault.given and remedy is not _EMPTY_ROW:
        return _GIVEN
    if fault.in_solver:
        remedy = f"{remedy} Or give that nan_safe subgradient=True." if remedy is _NORM else remedy
        return f"{_WRAP_INSIDE} If the value is used: {remedy}"
    return f"{remedy} {_NO_REPAIR}" if fault.operation else _ONLY_COMPILED


def _look_up(table: dict[str, str], name: str | None) -> str | None:
    return next((text for names, text in table.items() if name in names.split()), None)
