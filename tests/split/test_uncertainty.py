"""Standard errors, against lmfit, SciPy and algebra; and the log-determinants of maps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from strategies import examples

import treefreeze as tfz

X = np.linspace(0, 10, 60)
NOISE = np.random.default_rng(0).normal(0, 0.1, len(X))
Y = 2 + 0.5 * X + NOISE
(SLOPE, OFFSET), LINE_COVARIANCE = np.polyfit(X, Y, 1, cov=True)
SLOPE_ERROR, OFFSET_ERROR = np.sqrt(np.diag(LINE_COVARIANCE))
VARIANCE = np.sum((OFFSET + SLOPE * X - Y) ** 2) / (len(X) - 2)
KINDS = ["residuals", "nll"]


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64(True):
        yield


def of_line(model, predict, kind="residuals", **options):
    """The errors of a model of the data `Y`. Its likelihood has the variance that they show."""
    y = Y.copy()  # JAX remembers the dtype that it gave a NumPy array, even once x64 is off.

    def nll(model):
        return jnp.sum((predict(model) - y) ** 2) / (2 * VARIANCE)

    fun = nll if kind == "nll" else lambda model: predict(model) - y
    return tfz.uncertainty(model, **{kind: fun}, **options)


def line(model):
    return model["offset"] + model["slope"] * X


def peaks(m, np=jnp):
    first, second = (np.exp(-(((X - m[f"c{i}"]) / m[f"w{i}"]) ** 2)) for i in (1, 2))
    return m["base"] + m["a1"] * first + m["a2"] * second


@pytest.mark.sample(1)
@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("via", [(), [tfz.mapped("a1", jnp.exp, jnp.log)]], ids=["plain", "map"])
def test_errors_are_lmfits_under_ties_bounds_and_expressions(via, absolute):
    lmfit = pytest.importorskip("lmfit")
    truth = {"a1": 3.0, "a2": 1.5, "base": 0.5, "c1": 4.0, "c2": 6.0, "w1": 0.9, "w2": 0.9}
    y, start = peaks(truth, np) + NOISE, lmfit.create_params(**truth)
    for name, options in {
        "a1": {"min": 0.1, "max": 10},
        "a2": {"expr": "a1 * w1 / 2"},
        "c2": {"vary": False},
        "w2": {"expr": "w1"},
    }.items():
        start[name].set(**options)
    start.add("area", expr="a1 * w1 + a2 * w2")
    tight = {"xtol": 1e-14, "ftol": 1e-14, "scale_covar": not absolute}
    theirs = lmfit.minimize(lambda p: (peaks(p.valuesdict(), np) - y) / 0.2, start, **tight)

    rules = [tfz.tied("w1", "w2"), tfz.bounded("a1", 0.1, 10), *via]
    rules.append(tfz.derived("a2", lambda m: m["a1"] * m["w1"] / 2))
    model = {name: theirs.params[name].value for name in truth} | {"label": "run", "count": 2}
    ours = tfz.uncertainty(
        model,
        residuals=lambda m: (peaks(m) - y) / 0.2,
        absolute_sigma=absolute,
        frozen="c2",
        via=rules,
    )
    assert ours.names == ["a1", "a2", "base", "c1", "w1", "w2"]
    assert (ours.errors["label"], ours.errors["count"], ours.errors["c2"]) == (None, None, 0)
    assert_allclose([ours.errors[n] for n in truth], [theirs.params[n].stderr for n in truth], 1e-3)
    free = np.ix_(*[list(map(ours.names.index, theirs.var_names))] * 2)
    assert_allclose(ours.covariance[free], theirs.covar, 1e-3, 1e-7)
    assert_allclose(ours.correlation[0, 4], theirs.params["a1"].correl["w1"], 1e-3)
    area = theirs.params["area"]
    found = ours.of(lambda m: m["a1"] * m["w1"] + m["a2"] * m["w2"])
    assert_allclose(found, (area.value, area.stderr), 1e-3)
    assert f"Reduced χ² is {theirs.redchi:.4g}, with 56 degrees" in repr(ours)


@pytest.mark.sample(1)
@pytest.mark.parametrize("via", [(), tfz.mapped("sigma", jnp.exp, jnp.log)], ids=["plain", "map"])
def test_a_normal_likelihood_has_the_textbook_errors(via):
    def nll(m):
        return -jax.scipy.stats.norm.logpdf(Y, m["mean"], m["sigma"]).sum()

    found = tfz.uncertainty({"mean": Y.mean(), "sigma": Y.std()}, nll=nll, via=via)
    assert_allclose(found.covariance, np.diag([1, 0.5]) * Y.var() / len(Y), 1e-9, 1e-12)


@examples(10)
@given(power=st.integers(-10, 10), kind=st.sampled_from(KINDS), is_mapped=st.booleans())
def test_errors_follow_the_units_and_ignore_the_map(power, kind, is_mapped):
    unit, via = 10.0**power, tfz.mapped("slope", jnp.exp, jnp.log) if is_mapped else ()
    model = {"offset": OFFSET, "slope": SLOPE * unit}
    found = of_line(model, lambda m: m["offset"] + m["slope"] / unit * X, kind, via=via)
    assert_allclose(list(found.errors.values()), [OFFSET_ERROR, SLOPE_ERROR * unit], 1e-8)


def test_the_table_and_a_confidence_band():
    model = {"line": jnp.array([SLOPE, OFFSET, 7.0])}
    options = {"frozen": tfz.index[2], "via": tfz.bounded(tfz.index[0], low=0)}
    found = of_line(model, lambda m: jnp.polyval(m["line"][:2], X), **options)
    assert repr(found).splitlines() == [
        f"line[0]  {SLOPE:.4f} ± {SLOPE_ERROR:.4f}  bounded(0, inf)",
        f"line[1]   {OFFSET:.3f} ± {OFFSET_ERROR:.3f}",
        "Strong correlations:",
        f"  {LINE_COVARIANCE[0, 1] / SLOPE_ERROR / OFFSET_ERROR:.3f}  line[0] and line[1]",
        f"Reduced χ² is {VARIANCE:.4g}, with 58 degrees of freedom.",
    ]
    design = np.vander(X, 2)
    _, band = found.of(lambda m: {"y": jnp.polyval(m["line"][:2], X)})
    assert_allclose(band["y"] ** 2, np.diag(design @ LINE_COVARIANCE @ design.T), 1e-9)


@pytest.mark.sample(2)
@pytest.mark.parametrize("gap", [0, 1e-9])
@pytest.mark.parametrize("kind", KINDS)
def test_a_value_on_its_bound_is_held(kind, gap):
    offset = np.mean(Y - 0.4 * X)
    model = {"offset": offset, "slope": 0.4 - gap, "twice": 0.0}
    rules = [tfz.bounded("slope", high=0.4), tfz.derived("twice", lambda m: 2 * m["slope"])]
    found = of_line(model, line, kind, via=rules)
    variance = VARIANCE if kind == "nll" else np.var(Y - 0.4 * X, ddof=1)
    assert_allclose(list(found.errors.values()), [np.sqrt(variance / 60), np.nan, np.nan], 1e-6)
    assert repr(found).splitlines()[1].endswith("bounded(-inf, 0.4), held on its bound")


def test_a_bound_that_the_fit_would_leave_is_no_minimum():
    model = {"offset": np.mean(Y - 0.4 * X), "slope": 0.4}
    with pytest.warns(UserWarning, match="not at a minimum"):
        of_line(model, line, via=tfz.bounded("slope", low=0.4))


DEGENERATE = {
    "sum": (lambda m: m["a"] + 1e6 * m["b"], {"a": OFFSET - 1, "b": 1e-6}, '"a", "b"'),
    "product": (lambda m: m["a"] * m["b"], {"a": OFFSET / 3, "b": 3.0}, '"a", "b"'),
    "rough product": (lambda m: m["a"] * m["b"], {"a": OFFSET / 3, "b": 3.0001}, '"a", "b"'),
    "unused": (lambda m: m["b"], {"a": 1.0, "b": OFFSET}, '"a"'),
    "cancelled": (
        lambda m: m["b"] * (m["a"] * (1 + X)) / (1 + X) / m["a"],
        {"a": 1.7, "b": OFFSET},
        '"a"',
    ),
}


@pytest.mark.sample("residuals-sum", "nll-rough product")
@pytest.mark.parametrize("case", DEGENERATE)
@pytest.mark.parametrize("kind", KINDS)
def test_what_the_data_do_not_determine_is_infinite_and_the_others_keep_theirs(kind, case):
    offset, model, names = DEGENERATE[case]
    with pytest.warns(UserWarning, match=f"do not determine {names}, whose"):
        found = of_line(model | {"slope": SLOPE}, lambda m: offset(m) + m["slope"] * X, kind)
    b = OFFSET_ERROR if names == '"a"' else np.inf
    assert_allclose(list(found.errors.values()), [np.inf, b, SLOPE_ERROR], 1e-4)
    if names != '"a"':
        assert_allclose(found.of(offset)[1], OFFSET_ERROR, 1e-4)


def test_softmax_is_harmless_and_gives_the_multinomial_covariance():
    counts = np.array([500.0, 300, 199, 1])
    p, rule = counts / 1000, tfz.mapped(True, jax.nn.softmax, jnp.log)
    found = tfz.uncertainty(p, nll=lambda p: -counts @ jnp.log(p), via=rule)
    assert_allclose(found.covariance, (np.diag(p) - np.outer(p, p)) / 1000, 1e-8)


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_is_not_at_a_minimum_gets_a_warning(kind):
    with pytest.warns(UserWarning, match='not at a minimum: that is some 1.* in "offset"'):
        of_line({"offset": OFFSET + 0.0125, "slope": SLOPE}, line, kind)


def test_a_maximum_and_too_few_residuals_get_no_finite_error():
    with pytest.warns(UserWarning, match="curves downwards"):
        assert np.isnan(tfz.uncertainty(0.0, nll=jnp.cos).errors)
    with pytest.warns(UserWarning, match="no more residuals than free numbers"):
        assert np.isinf(tfz.uncertainty(1.0, residuals=lambda x: x - 1).errors)


@pytest.mark.sample(0)
def test_data_without_noise_give_no_warning():
    found = tfz.uncertainty(
        {"offset": 0.1, "slope": 0.3}, residuals=lambda m: line(m) - (1 + 3 * X) / 10
    )
    assert found.errors["slope"] < 1e-15


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", ["fine", "correlated", "rounded"])
def test_float32_is_right_or_gets_a_warning(case, kind):
    shift, lift = {"fine": (0, 0), "correlated": (3e5, 0), "rounded": (0, 1e5)}[case]
    model = {"offset": float(OFFSET - SLOPE * shift + lift), "slope": float(SLOPE)}

    def errors():
        return of_line(model, lambda m: m["offset"] + m["slope"] * (X + shift) - lift, kind).errors

    with jax.enable_x64(False):
        if case == "fine":
            assert_allclose(errors()["slope"], SLOPE_ERROR, 1e-4)
        else:
            with pytest.warns(UserWarning) as caught:  # noqa: PT030 (there may be several)
                errors()
            assert any("float32 is too coarse" in str(each.message) for each in caught)


@pytest.mark.sample(0)
def test_a_hundred_pixels_of_a_million():
    rng = np.random.default_rng(0)
    image, places = np.zeros((1000, 1000)), np.zeros((1000, 1000), bool)
    places.flat[rng.choice(10**6, 100, replace=False)] = True
    data = np.where(places, 0, rng.normal(size=image.shape))
    options = {"trainable": places, "absolute_sigma": True}
    found = tfz.uncertainty(image, residuals=lambda image: 4 * (image - data), **options)
    assert_allclose(found.errors, places / 4)
    assert found.covariance.shape == (100, 100)


@pytest.mark.sample(0)
def test_complex_residuals_and_a_function_with_no_forward_mode():
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (g,))

    def residuals(model):
        misfit = identity(line(model)) - Y
        return {"pairs": misfit[:20] + 1j * misfit[20:40], "rest": misfit[40:]}

    found = tfz.uncertainty({"offset": OFFSET, "slope": SLOPE}, residuals=residuals)
    assert_allclose(found.covariance[::-1, ::-1], LINE_COVARIANCE, 1e-9)


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (1.0, {}, "one function of the model"),
        (1.0, {"nll": abs, "residuals": abs}, "one function of the model"),
        (1.0, {"nll": lambda x: x * X}, r"must give a scalar, not float64\[60\]"),
        (1.0, {"nll": np.exp}, "jax.numpy in place of NumPy"),
        (-1.0, {"nll": jnp.log}, "1 of the function's 1 results are not finite"),
        ({"v": 0.0}, {"residuals": lambda m: m["v"] ** 0.5 + X}, 'derivative in "v" is not finite'),
        ({"z": 1j}, {"nll": lambda m: abs(m["z"])}, '"z" is complex128'),
        (np.eye(3), {"nll": jnp.sum, "via": tfz.adapted(True, lambda *_: 0.0, jnp.add)}, "adapted"),
    ],
)
def test_bad_input_is_refused(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tfz.uncertainty(model, **options)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("rule", "value"),
    [((jnp.exp, jnp.log), 1e-9), ((jnp.square, jnp.sqrt), 1e-9), ((jnp.square, jnp.sqrt), 0.0)],
)
def test_a_value_at_the_end_of_its_maps_range_is_held(rule, value):
    model, via = {"drop": value, "offset": Y.mean()}, tfz.mapped("drop", *rule)
    found = of_line(model, lambda m: m["offset"] - m["drop"] * X, "nll", via=via)
    assert_allclose(list(found.errors.values()), [np.nan, np.sqrt(VARIANCE / 60)], 1e-6)


@pytest.mark.sample(0)
def test_a_share_that_has_gone_to_zero_is_held_and_a_sum_of_shares_is_exact():
    counts, rule = np.array([30.0, 70, 0]), tfz.mapped(True, jax.nn.softmax, jnp.log)
    found = tfz.uncertainty(
        np.array([0.3, 0.7 - 1e-10, 1e-10]), nll=lambda p: -counts @ jnp.log(p), via=rule
    )
    assert_allclose(found.errors, [*[np.sqrt(0.21 / 100)] * 2, np.nan], 1e-6)

    counts = np.array([1.0, 1, 9998])
    options = {"absolute_sigma": True, "via": rule}
    found = tfz.uncertainty(
        counts / 1e4, residuals=lambda p: (1e4 * p - counts) / counts**0.5, **options
    )
    assert_allclose(found.errors**2, counts * (1e4 - counts) / 1e12, 1e-6)
    assert found.of(jnp.sum)[1] < 1e-12


@pytest.mark.sample(0)
@pytest.mark.parametrize("kind", KINDS)
def test_an_absent_peak_has_no_position_and_spoils_nothing(kind):
    def predict(m):
        return line(m) + m["height"] * sign * jnp.exp(-((X - m["centre"]) ** 2))

    sign = np.sign((OFFSET + SLOPE * X - Y) @ np.exp(-((X - 5) ** 2)))  # The data want no peak.
    model = {"centre": 5.0, "height": 1e-12, "offset": OFFSET, "slope": SLOPE}
    with pytest.warns(UserWarning, match='do not determine "centre",'):
        found = of_line(model, predict, kind, via=tfz.bounded(["centre", "height"], 0, 10))
    assert_allclose(list(found.errors.values()), [np.inf, np.nan, OFFSET_ERROR, SLOPE_ERROR], 1e-6)


@pytest.mark.sample(0)
def test_a_singularity_on_a_bound_and_masked_residuals_leave_the_errors_alone():
    def residuals(m):
        return jnp.append(m["offset"] - jnp.sqrt(m["drop"]) * X - Y, jnp.zeros(100))

    model = {"drop": 0.0, "offset": Y.mean()}
    found = tfz.uncertainty(model, residuals=residuals, via=tfz.bounded("drop", low=0))
    assert_allclose(list(found.errors.values()), [np.nan, Y.std(ddof=1) / np.sqrt(60)], 1e-6)


@pytest.mark.sample(0)
@pytest.mark.parametrize("unit", [1e-19, 1e24])
def test_a_float32_likelihood_takes_si_units(unit):
    model = {"offset": float(OFFSET), "slope": float(SLOPE * unit)}
    with jax.enable_x64(False):
        errors = of_line(model, lambda m: m["offset"] + m["slope"] / unit * (X + 0), "nll").errors
    assert_allclose(list(errors.values()), [OFFSET_ERROR, SLOPE_ERROR * unit], 1e-3)


def simplex(free):
    return jax.nn.softmax(jnp.append(free, 0))


SIMPLEX = tfz.mapped("weights", simplex, lambda p: jnp.log(p[:-1] / p[-1]))
POSITIVE = tfz.mapped("rate*", jnp.exp, jnp.log)


def test_log_det_counts_a_tie_once_and_a_frozen_element_not_at_all():
    rates, weights = np.array([2.0, 3.0, 5.0]), np.array([0.2, 0.3, 0.5])
    model = {"free": 7.0, "rates": rates, "rates2": rates, "weights": weights}
    options = {"frozen": tfz.path("rates") & tfz.index[0]}
    options["via"] = [POSITIVE, SIMPLEX, tfz.tied("rates", "rates2")]
    (params, rest), (vector, unravel) = (f(model, **options) for f in (tfz.split, tfz.ravel))
    # The simplex has √3 times the area of its shadow, whose Jacobian is the product of the weights.
    expected = np.log(3 * 5) + np.log(weights.prod() * np.sqrt(3))
    assert_allclose([rest.log_det(params), jax.jit(unravel.log_det)(vector)], expected)
    assert tfz.ravel(model)[1].log_det(jnp.zeros(10)) == 0


@pytest.mark.sample(0)
def test_log_det_sees_a_map_that_mixes_only_within_rows():
    rule = tfz.mapped(True, lambda x: x * x[:, :1], lambda y: y / jnp.sqrt(y[:, :1]))
    params, rest = tfz.split(np.array([[4.0, 1.0], [9.0, 1.0]]), via=rule)
    assert_allclose(rest.log_det(params), np.log(2 * 4 * 2 * 9))


@pytest.mark.sample(0)
def test_an_elementwise_log_det_builds_no_matrix():
    params, rest = tfz.split(
        np.ones(10**6), via=tfz.mapped(True, jax.nn.softplus, lambda y: jnp.log(jnp.expm1(y)))
    )
    assert_allclose(rest.log_det(params), 10**6 * np.log(1 - np.exp(-1)))


def test_a_redundant_map_has_no_log_det():
    params, rest = tfz.split({"p": np.ones(3) / 3}, via=tfz.mapped("p", jax.nn.softmax, jnp.log))
    with pytest.raises(ValueError, match=r'for "p": it takes many free numbers to the same'):
        jax.jit(rest.log_det)(params)


@pytest.mark.sample(0)
def test_blackjax_recovers_a_gamma_and_a_dirichlet_posterior():
    blackjax = pytest.importorskip("blackjax")
    alpha, stats = np.array([2.0, 3.0, 5.0]), jax.scipy.stats
    start, unravel = tfz.ravel({"rate": 1.0, "weights": np.ones(3) / 3}, via=[POSITIVE, SIMPLEX])

    def log_density(vector):
        model = unravel(vector)
        prior = stats.gamma.logpdf(model["rate"], 3) + (alpha - 1) @ jnp.log(model["weights"])
        return prior + unravel.log_det(vector)

    def step(state, key):
        state, _ = nuts.step(key, state)
        return state, unravel(state.position)

    nuts = blackjax.nuts(log_density, 0.4, jnp.ones(3))
    _, draws = jax.lax.scan(step, nuts.init(start), jax.random.split(jax.random.key(0), 8000))
    assert_allclose([draws["rate"].mean(), draws["rate"].var()], [3, 3], 0.1)
    assert_allclose(draws["weights"].mean(0), alpha / 10, atol=0.01)
    assert_allclose(draws["weights"].var(0), scipy.stats.dirichlet.var(alpha), 0.1)
