"""How much `diagnose` compiles, and what it shows meanwhile."""

import contextlib
import itertools
import time

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from treefreeze import diagnose
from treefreeze._diagnose import eager, progress, running
from treefreeze._jaxpr.walk import bind, evaluate


@contextlib.contextmanager
def compilations():
    """The names of the programs that are compiled, or fetched from the cache on disk."""
    names = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def stack(gains):
    h = np.linspace(0, 1, 4, dtype=np.float32)
    for gain in gains:
        h = h + jnp.tanh(h * gain)
    return h.sum()


def test_a_healthy_stack_is_compiled_once():
    gains = list(jnp.full((6, 4), 0.1))
    with compilations() as names:
        assert diagnose(stack, gains).findings == []
    assert names.count("jit(run)") == 1
    assert len(names) <= 2


@pytest.mark.sample(1)
@pytest.mark.default_codegen
@pytest.mark.parametrize("wrap", [jax.jit, lambda fun: fun], ids=["jit", "plain"])
def test_the_code_compiled_for_a_stack_grows_in_step_with_its_depth(wrap):
    def size(depth):
        gains = [np.full(4, 0.1, np.float32)] * depth
        closed = jax.make_jaxpr(jax.grad(wrap(stack)))(gains)
        lowered = jax.jit(lambda args: running._in_short_chains(closed, args)).lower(gains)
        return lowered.compile(running._AS_WRITTEN).as_text().count(" = f32")

    assert size(36) < 4 * size(12)


@pytest.mark.sample(0)
@pytest.mark.parametrize(
    ("term", "repairable"),
    [
        (lambda y, p: jnp.where(y > p, jnp.sqrt(y - p), 0), True),
        (lambda y, p: p * jnp.sqrt(y - 0.5), False),
    ],
    ids=["discarded", "infinite slope"],
)
def test_a_short_solve_is_followed_with_few_compilations(term, repairable):
    def fun(p):
        field = diffrax.ODETerm(lambda t, y, p: term(y, p))
        y0 = jnp.array([0.5, 5.0])
        return diffrax.diffeqsolve(field, diffrax.Tsit5(), 0, 1, 0.1, y0, p).ys.sum()

    with compilations() as names:
        (finding,) = diagnose(fun, 1.0).findings
    assert (finding.operation, finding.repairable) == ("sqrt", repairable)
    # The gradient, the repaired one, and the bodies of the loops over steps and over stages.
    assert names.count("jit(run)") <= 8
    assert len(names) < 60


def test_no_repair_is_compiled_for_a_nan_that_reaches_the_value():
    with compilations() as names:
        (finding,) = diagnose(jnp.sqrt, -1.0).findings
    assert not finding.repairable
    assert names.count("jit(run)") == 1


def test_a_short_loop_is_followed_without_compiling_it_again():
    def fun(p):
        return p * lax.while_loop(lambda x: x > -1, jnp.log, lax.stop_gradient(p) * 0)

    with compilations() as names:
        (finding,) = diagnose(fun, 1.0).findings
    assert finding.operation == "log"
    assert names.count("jit(run)") == 2  # the gradient, and the repaired one


EDGES = np.float32([0, -0.0, 1, -3, 1e-30, 1e30, np.inf, -np.inf, np.nan])
LEFT, RIGHT = map(np.float32, zip(*itertools.product(EDGES, EDGES), strict=True))
COUNTS = np.int32([-7, 0, 2, 2**31 - 1])
CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("fun", "args"),
    [
        *((fun, (LEFT, RIGHT)) for fun in (lax.add, lax.sub, lax.mul, lax.div, lax.le, lax.ne)),
        *((fun, (COUNTS, COUNTS[::-1])) for fun in (lax.add, lax.mul, lax.div, lax.bitwise_and)),
        (lax.mul, (np.float32(1e-20), np.float32(1e-20))),
        (lax.gt, (np.float32(1e-40), np.float32(0))),
        (lambda x: lax.convert_element_type(x, np.int32), (EDGES,)),
        (lambda x: lax.convert_element_type(x, np.float32), (COUNTS,)),
        (lambda x: lax.convert_element_type(x, bool), (COUNTS,)),
        (lax.select_n, (np.int32([2, 0, 1, 1]), *CUBE[0])),
        (lambda x: lax.broadcast_in_dim(x, (3, 2, 4), (0, 2)), (CUBE[0, :, :1],)),
        (lambda x: lax.reshape(x, (6, 4), (2, 0, 1)), (CUBE,)),
        (lambda x, i: lax.dynamic_slice(x, [i] * 3, (1, 2, 2)), (CUBE, np.uint32(2))),
        (lambda x, i: lax.dynamic_update_slice(x, x[:1, :2], [i] * 3), (CUBE, np.uint32(5))),
    ],
)
def test_an_operation_that_is_not_compiled_gives_what_the_device_does(fun, args):
    def both(eqn, operands):
        results = bind(eqn, operands)
        for ours, theirs in zip(eager.run_equation(eqn, operands), results, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
        return results

    evaluate(jax.make_jaxpr(fun)(*args), args, both)


def shown(capsys, monkeypatch):
    """What is written during a call that lasts until something is."""
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    parts = []

    def fun(x):
        for _ in range(6000):
            parts.append(capsys.readouterr())
            if any(parts[-1]):
                break
            time.sleep(0.01)
        return x

    diagnose(fun, 1.0)
    return ["".join(texts) for texts in zip(*parts, capsys.readouterr(), strict=True)]


def test_a_log_gets_whole_lines(capsys, monkeypatch):
    out, err = shown(capsys, monkeypatch)
    assert err.startswith("diagnose: tracing the function, ")
    assert not out
    assert "\r" not in err


def test_a_terminal_gets_one_line_that_is_wiped_at_the_end(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")  # the same, to Rich 13
    monkeypatch.setenv("TERM", "xterm")
    out, err = shown(capsys, monkeypatch)
    assert err.startswith("\rdiagnose: tracing")
    assert err.endswith(" \r")
    assert not out
    assert "\n" not in err


def test_a_notebook_gets_that_line_on_standard_output(capsys, monkeypatch):
    shell = type("ZMQInteractiveShell", (), {})()
    monkeypatch.setattr("builtins.get_ipython", lambda: shell, raising=False)
    out, err = shown(capsys, monkeypatch)
    assert out.startswith("\rdiagnose: tracing")
    assert not err


def test_a_call_that_ends_in_time_shows_nothing(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 600)
    diagnose(jnp.sin, 1.0)
    assert capsys.readouterr() == ("", "")
