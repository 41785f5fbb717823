import inspect
import runpy

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from gradients import singular
from jax import lax

import treefreeze as tfz
from treefreeze import diagnose, nan_safe


def line_of(fun, text):
    lines, first = inspect.getsourcelines(fun)
    return first + next(i for i, line in enumerate(lines) if text in line)


def facts(report):
    return [(f.kind, f.paths, f.operation, f.repairable) for f in report.findings]


@pytest.mark.sample(3)
@pytest.mark.parametrize("case", singular.DISCARDED + singular.REACHING, ids=str)
def test_it_names_the_line_and_knows_whether_nan_safe_repairs_it(case):
    report = diagnose(lambda p: jax.jit(case.fun)(p["x"]) + p["y"], {"x": case.at, "y": 1.0})
    places = {(f.file, f.line) for f in report.findings}
    assert (singular.__file__, case.line) in places
    # Newer versions of JAX give these two derivatives of their own.
    assert {f.operation for f in report.findings} & {case.operation, "softmax", "logsumexp"}
    assert {(f.kind, f.paths) for f in report.findings} == {("nonfinite", ("x",))}
    assert {f.repairable for f in report.findings} == {case.slope is not None}


def test_a_healthy_gradient_has_no_findings_though_the_function_makes_nans():
    def fun(w):
        data = jnp.nan_to_num(jnp.log(jnp.array([-1.0, 2.0])))
        return jax.nn.softmax(jnp.where(data > 0, w * data, -np.inf))[1] + w.sum()

    report = diagnose(fun, jnp.ones(2))
    assert report.findings == []
    assert str(report) == "The gradient is finite, and can reach every trainable leaf."


def test_a_harmless_nan_in_the_same_array_is_not_blamed():
    def fun(w):
        data = jnp.log(jnp.array([-1.0, 1.0, 1.0]))
        data = jnp.sqrt(data + jnp.array([0.0, -1.0, 1.0]))
        return (w * data[1:]).sum()

    (finding,) = diagnose(fun, jnp.ones(2)).findings
    assert (finding.operation, finding.line) == ("sqrt", line_of(fun, "sqrt"))


def test_each_cause_lists_its_own_leaves_and_its_own_prospects():
    def fun(p):
        masked = jnp.where(p["a"] > 0, jnp.log(p["a"] * p["b"]), 0)
        return masked + jnp.sqrt(p["b"] - p["c"]) + jnp.floor(p["d"]) + p["fine"]

    report = diagnose(fun, {"a": 0.0, "b": 1.0, "c": 1.0, "d": 1.0, "e": 1.0, "fine": 1.0, "n": 3})
    assert facts(report) == [
        ("nonfinite", ("a", "b"), "log", True),
        ("nonfinite", ("b", "c"), "sqrt", False),
        ("blocked", ("d",), "floor", False),
        ("unused", ("e",), None, False),
    ]
    assert (report.findings[-1].file, report.findings[-1].line) == (None, None)


def test_a_function_that_jax_has_cached_is_blamed_where_it_is_called_now():
    def fun(x):
        healthy = jnp.linalg.norm(x + 1)
        return healthy + jnp.linalg.norm(x)

    (finding,) = diagnose(fun, jnp.zeros(3)).findings
    assert (finding.file, finding.line) == (__file__, line_of(fun, "return"))


def test_it_finds_one_bad_step_of_a_long_loop_under_cond_and_checkpoint():
    @jax.checkpoint
    def cell(h, w, t):
        return lax.cond(t > 0, lambda: jnp.tanh(h + w / (t - 900)), lambda: h)

    def fun(w):
        return lax.fori_loop(0, 1000, lambda t, h: cell(h, w, t), 0.0)

    (finding,) = diagnose(fun, 1.0).findings
    assert (finding.operation, finding.line) == ("div", line_of(cell, "return"))


def test_a_library_layer_is_blamed_on_the_line_that_calls_it_and_its_own_is_shown():
    def fun(norm):
        return norm(jnp.ones(3)).sum()

    (finding,) = diagnose(fun, eqx.nn.LayerNorm(3, eps=0.0)).findings
    assert (finding.paths, finding.file) == (("weight",), __file__)
    assert finding.line == line_of(fun, "return")
    source = inspect.getsourcefile(eqx.nn.LayerNorm)
    assert f"{source}:{line_of(eqx.nn.LayerNorm, 'rsqrt(')}\n" in str(finding)


def test_each_line_of_a_library_that_one_call_fails_on_is_shown(tmp_path):
    source = tmp_path / "site-packages" / "physics.py"
    source.parent.mkdir()
    source.write_text(
        "import jax\n"
        "@jax.jit\n"
        "def energy(a, b):\n"
        "    first = jax.numpy.sqrt(a)\n"
        "    return first + jax.numpy.sqrt(b)\n"
    )
    energy = runpy.run_path(str(source))["energy"]
    (finding,) = diagnose(lambda p: energy(*p), [-1.0, -1.0]).findings
    assert (finding.file, finding.paths) == (__file__, ("0", "1"))
    assert f"{source}:4\n      first = jax.numpy.sqrt(a)" in str(finding)
    assert f"{source}:5\n" in str(finding)


@pytest.mark.sample(0)
def test_a_singular_matrix_is_blamed_on_its_solve():
    (finding,) = diagnose(
        lambda w: jnp.linalg.solve(jnp.diag(w), w).sum(), jnp.arange(2.0)
    ).findings
    assert "singular" in finding.advice


def test_a_custom_rule_is_blamed_by_name():
    @jax.custom_jvp
    def root(x):
        return jnp.sqrt(x)

    root.defjvps(lambda t, y, x: t / (2 * y))
    (finding,) = diagnose(lambda x: root(x)[1], jnp.array([0.0, 1.0])).findings
    assert (finding.operation, finding.file, finding.repairable) == ("root", __file__, True)


def test_a_nan_in_the_data_is_called_that():
    (finding,) = diagnose(lambda w, y: ((w - y.T) ** 2).sum(), 1.0, y=jnp.full(2, np.nan)).findings
    assert (finding.operation, finding.repairable) == ("sub", False)
    assert "nan_to_num" in finding.advice


def test_frozen_elements_and_auxiliary_results_are_left_out():
    def fun(p):
        return jnp.sqrt(p["x"]).sum(), {"logged": p["y"], "name": "text"}

    model = {"x": jnp.array([0.0, 1.0]), "y": 1.0}
    report = diagnose(fun, model, has_aux=True, frozen=tfz.path("x") & tfz.index[0])
    assert facts(report) == [("unused", ("y",), None, False)]


def test_a_function_under_nan_safe_shows_what_is_left():
    def fun(p):
        return jnp.where(p[0] > 0, jnp.log(p[0]), 0) + jnp.sqrt(p[1])

    assert facts(diagnose(nan_safe(fun), [0.0, 0.0])) == [("nonfinite", ("1",), "sqrt", False)]


def test_it_names_the_cast_that_keeps_an_index_from_being_learned():
    def fun(i):
        ramp = jnp.arange(5.0)
        return jnp.sum((ramp.at[jnp.round(i).astype(int)].set(2) - ramp) ** 2)

    (finding,) = diagnose(fun, 4.0).findings
    assert (finding.kind, finding.operation) == ("blocked", "convert_element_type")
    assert finding.line == line_of(fun, "astype")
    assert "soft_set" in finding.advice


@jax.custom_vjp
def opaque(x):
    return x


opaque.defvjp(lambda x: (x, None), lambda _, g: (None,))


@jax.custom_jvp
def straight_round(x):
    return jnp.round(x)


straight_round.defjvps(lambda t, *_: t)
RAMP = np.arange(2.0, dtype=np.float32)


@pytest.mark.parametrize(
    ("fun", "operation"),
    [
        (lambda x: jnp.round(x).sum(), "round"),
        (lambda x: jnp.asarray(RAMP)[jax.nn.softmax(x).argmax()], "argmax"),
        (lambda x: jnp.where(x > 0, RAMP, 1).sum(), "gt"),
        (lambda x: jax.nn.softmax(jnp.where(x != 0, RAMP, -9))[0], "ne"),
        (lambda x: jnp.sin(lax.stop_gradient(x)).sum(), "stop_gradient"),
        (lambda x: lax.sort_key_val(x, RAMP)[1][0], "sort"),
        (lambda x: lax.cond(x[0] < 0, lambda: 1.0, lambda: 2.0), "lt"),
        (lambda x: lax.fori_loop(0, 3, lambda _, c: (c[1], jnp.ceil(x[0])), (0.0, 0.0))[0], "ceil"),
        (lambda x: opaque(x).sum(), "opaque"),
        (lambda x: straight_round(x).sum(), None),
        (lambda x: (x + lax.stop_gradient(jnp.round(x) - x)).sum(), None),
        (lambda x: jax.nn.relu(-x).sum(), None),
        (lambda x: jnp.sort(x)[0], None),
    ],
)
def test_a_leaf_is_blocked_only_if_every_route_is(fun, operation):
    expected = [("blocked", ("",), operation, False)] if operation else []
    assert facts(diagnose(fun, jnp.ones(2))) == expected


def test_the_report_shows_the_source_line_and_a_remedy():
    text = str(diagnose(lambda p: singular.length_squared(p["v"]), {"v": jnp.zeros(2)}))
    assert 'NaN or infinite gradient: "v"' in text
    assert "sqrt (in norm)" in text
    assert "length = jnp.linalg.norm(v)" in text
    assert "jnp.sum(x**2)" in text
    assert "library" not in text


def test_it_prints_nothing_and_leaves_an_nnx_model_unchanged(capsys):
    def fun(model, x):
        jax.debug.print("running")
        return jnp.sqrt(model(x)).sum()

    model = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    findings = diagnose(fun, model, jnp.ones((3, 2))).findings
    assert {path for finding in findings for path in finding.paths} == {"bias", "scale"}
    assert not model.mean[...].any()
    assert capsys.readouterr().out == ""


def test_misuse_is_explained():
    with pytest.raises(TypeError, match=r"one number, not float32\[2\]"):
        diagnose(jnp.sin, jnp.ones(2))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: diagnose(jnp.sin, x))(1.0)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: lambda p: 2 * f(p)])
def test_it_sees_into_a_nan_safe_wherever_that_stands(wrap):
    def fun(p):
        repaired = jnp.where(p["a"] > 0, jnp.log(p["a"]), 0)
        length = jnp.sqrt(p["b"])
        return repaired + length + jnp.round(p["c"])

    report = diagnose(wrap(nan_safe(fun)), dict.fromkeys("abcd", 0.0))
    assert facts(report) == [
        ("nonfinite", ("b",), "sqrt", False),
        ("blocked", ("c",), "round", False),
        ("unused", ("d",), None, False),
    ]
    assert (report.findings[0].file, report.findings[0].line) == (__file__, line_of(fun, "sqrt"))


def test_a_nan_safe_that_was_not_told_of_aux_is_found_out():
    def fun(x):
        roots = jnp.sqrt(x)
        return roots[1], roots

    x = jnp.array([0.0, 1.0])
    assert diagnose(nan_safe(fun, has_aux=True), x, has_aux=True).findings == []
    (finding,) = diagnose(nan_safe(fun), x, has_aux=True).findings
    assert finding.operation == "sqrt"
    assert "has_aux=True" in finding.advice


@pytest.mark.parametrize(
    "step",
    [lambda b: jnp.heaviside(b, 0.5), lambda b: lax.while_loop(lambda c: c < b, jnp.exp, 0.0)],
    ids=["heaviside", "while"],
)
def test_a_leaf_that_is_only_compared_is_blocked(step):
    report = diagnose(lambda p: p["a"] * step(p["b"]), {"a": 1.0, "b": 2.0})
    assert facts(report) == [("blocked", ("b",), "lt", False)]


def test_a_gradient_that_is_all_zero_gets_a_note_and_no_finding():
    def fun(p):
        return jnp.sum((jnp.eye(3) + p["down"] @ p["up"] - 2) ** 2)

    report = diagnose(fun, {"down": jnp.zeros((3, 2)), "up": jnp.zeros((2, 3))})
    assert report.findings == []
    assert "all zero" in str(report)
    assert "can reach" not in str(report)
    assert "all zero" not in str(diagnose(fun, {"down": jnp.ones((3, 2)), "up": jnp.zeros((2, 3))}))


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("fun", "repairable"),
    [
        (lambda x: jnp.where(x == 0, 1, jnp.expm1(x) / x), False),
        (lambda x: jnp.where(x == 0, 1 + x / 2, jnp.expm1(x) / x), True),
        (lambda x: jnp.where(x == 0, 1, jnp.sin(x) / x), True),
        (lambda x: jnp.where(x == 0, 1, jnp.sin(300 * x) / (300 * x)), True),
        (lambda x: jnp.where(x == 0, 0, x**3 / x + 1e-2 * x), False),
        # Close to 0 the cosine rounds to 1, and both sides agree on a slope of 1, which is wrong.
        (lambda x: jnp.where(x == 0, x / 2, (1 - jnp.cos(x)) / x), True),
        (lambda x: jnp.where(x == 0, 0, (1 - jnp.cos(x)) / x), False),
        (lambda x: jnp.where(x == 0, 0, x**2 / x * jnp.exp(-((300 * x) ** 2))), False),
        # The sides of a kink differ, so they contradict nothing.
        (lambda x: jnp.where(x > 0, x**2 / x, 0), True),
    ],
    ids=["flat", "series", "sinc", "narrow", "small", "rounding", "flat cosine", "bump", "kink"],
)
def test_a_repaired_slope_is_checked_against_both_sides(fun, repairable):
    (finding,) = diagnose(fun, 0.0).findings
    assert finding.repairable == repairable
    assert ("wrong slope" in finding.advice) != repairable


def test_a_wrong_slope_is_found_under_nan_safe_and_only_for_its_own_leaf():
    def fun(p):
        flat = jnp.where(p["a"] == 0, 1, jnp.expm1(p["a"]) / p["a"])
        return flat + jnp.where(p["b"] == 0, 1, jnp.sin(p["b"]) / p["b"])

    (finding,) = diagnose(nan_safe(fun), {"a": 0.0, "b": 0.0}).findings
    assert (finding.paths, finding.line) == (("a",), line_of(fun, "expm1"))
    assert "wrong slope" in finding.advice


def test_it_keeps_the_subgradients_of_a_nan_safe():
    fun = nan_safe(lambda x: jnp.linalg.norm(x) + x[0], subgradient=True)
    assert diagnose(fun, jnp.zeros(2)).findings == []


def test_it_takes_a_combined_loss_and_speaks_of_the_model():
    def fun(model, x):
        h = x @ model["w"] + model["table"][:2].sum(0)
        return jnp.where(h > 0, jnp.sqrt(h), 0).sum() + jnp.floor(model["b"])

    model = {"b": 1.0, "table": jnp.zeros((5, 4)), "w": jnp.ones((3, 4))}
    rule = tfz.low_rank("w", 2, in_axis=0, key=jax.random.key(0))
    params, rest = tfz.split(
        model, frozen=tfz.path("table") & tfz.index[3:], via=rule, trainable="*"
    )
    report = diagnose(tfz.combined(fun), params, rest, -jnp.ones((2, 3)))
    assert facts(report) == [
        ("nonfinite", ("table", "w.down", "w.up"), "sqrt", True),
        ("blocked", ("b",), "floor", False),
    ]
    assert {finding.line for finding in report.findings} == {line_of(fun, "sqrt")}


def test_a_shared_variable_is_one_parameter():
    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    assert diagnose(lambda m: m["b"](jnp.ones(2)).sum(), {"a": layer, "b": layer}).findings == []


@pytest.mark.parametrize("setting", [jax.debug_nans, jax.debug_infs, jax.disable_jit])
def test_it_works_with_the_debugging_settings_of_jax(setting):
    with setting(True):
        report = diagnose(lambda x: jnp.where(x > 0, jnp.log(x), 0), 0.0)
    assert facts(report) == [("nonfinite", ("",), "log", True)]
