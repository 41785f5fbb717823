"""JAX's primitives, sorted by what they do with the elements of their operands.

They are listed by name, so a name that only some versions of JAX have does no harm.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Return each operand as it is.
IDENTITIES = _names("""
    CheckpointName copy device_put layout_constraint name optimization_barrier sharding_constraint
    stage
""")

# Move or add up elements, and use every one of them.
REARRANGEMENTS = _names("""
    broadcast_in_dim concatenate cumsum reduce_sum reshape reshard rev split squeeze stack tile
    transpose unstack
""")

# Move or add up elements, and may leave some out. Which ones depends on no float.
INDEXING = _names("""
    dynamic_slice dynamic_update_slice gather pad reduce_window_sum scatter scatter-add scatter-sub
    select_n slice
""")

# Move elements, chosen by comparing them.
CONTESTS = _names("""
    approx_top_k cummax cummin reduce_window_max reduce_window_min scatter-max scatter-min sort
    top_k
""")

# Elementwise, and return one of their operands.
EXTREMA = _names("clamp max min")

# Elementwise, with a constant derivative.
LINEAR = _names("""
    add add_any complex conj convert_element_type imag neg real reduce_precision sub with_tangent_of
""")

# Elementwise, with a derivative that depends on the operands and so may not be finite.
NONLINEAR = _names("""
    abs acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
    cbrt cos cosh cospi digamma div erf erf_inv erfc exp exp2 exp2m1 expm1 fma fmuladd igamma
    igamma_grad_a igammac integer_pow lgamma log log1p log2 log2p1 logistic mul nextafter
    one_minus_square polygamma polynomial pow regularized_incomplete_beta rem rsqrt sin sinh sinpi
    sqrt square tan tanh tanpi zeta
""")

# Return floats, yet pass no derivative.
BARRIERS = _names("bitcast_convert_type ceil floor round sign stop_gradient")

# Make booleans of floats.
COMPARISONS = _names("eq ge gt is_finite le lt ne")

# Elementwise, on the bits of integers.
BITWISE = _names("clz population_count shift_left shift_right_arithmetic shift_right_logical")

# Act on each matrix of a batch alone.
FACTORISATIONS = _names("cholesky eig eigh lu qr svd")

# Have a derivative that computes the results in its own way, which may round differently.
REDERIVED = _names("custom_jvp_call custom_vjp_call eig eigh svd")

# Combine the elements along some axes.
REDUCTIONS = _names("""
    argmax argmin cumsum reduce_and reduce_max reduce_min reduce_or reduce_sum reduce_window_sum
""")

# Make random bits or keys from a key.
RANDOM = _names("random_bits random_fold_in random_seed random_split random_unwrap random_wrap")

CONTRACTIONS = _names("conv_general_dilated dot_general")

ROUTING = IDENTITIES | REARRANGEMENTS | INDEXING

ARITHMETIC = LINEAR | NONLINEAR | EXTREMA | BARRIERS

ELEMENTWISE = ARITHMETIC | COMPARISONS | _names("and not or select_n xor")

# Change at most the type of their one operand.
RETYPINGS = _names("convert_element_type copy mesh_cast name pvary reshard")

# Leave each element where it is.
IN_PLACE = ELEMENTWISE | RETYPINGS | {"stage"}

# Do no more than call their one sub-jaxpr on their operands.
PLAIN_CALLS = _names("call closed_call eval_jaxpr jit")

# Call a function that has a derivative of its own.
CUSTOM_CALLS = _names("custom_jvp_call custom_vjp_call")

# The same by kind, with the forms that they take under `jax_custom_jvp3` and `jax_custom_vjp3`.
CUSTOM_JVPS = _names("CustomJVPTraced custom_jvp_call")
CUSTOM_VJPS = _names("CustomVJPTraced custom_vjp_call")

# Have a finite derivative wherever their operands and result are finite and of moderate size.
REGULAR = _names("""
    abs asinh atan bessel_i0e bessel_i1e cos cosh cospi cumlogsumexp cumprod erf erfc exp exp2
    exp2m1 expm1 fft logistic mul reduce_max reduce_min reduce_prod sin sinh sinpi square tanh
""")

# Have an infinite derivative at some point where their value is finite.
CUSPS = _names("acos acosh acospi asin asinpi atan2 atan2pi cbrt pow sqrt")

# Have no singularity where their first operand is positive.
SINGULAR_AT_ZERO = _names("cbrt integer_pow log log1p log2 pow rsqrt sqrt")

# Overflow for operands of moderate size.
EXPONENTIALS = _names("cosh exp exp2 expm1 pow sinh")

# Level off, at least as fast as a reciprocal, on one side or both.
SATURATING = _names("atan erf erfc exp exp2 expm1 logistic tanh")
