"""The public names and signatures. Programs depend on them: only add to what is pinned here."""

import inspect
import operator

import jax
import jax.numpy as jnp
import optax
import pytest
from beartype import beartype
from jaxtyping import Array, Float, TypeCheckError, jaxtyped

import treefreeze as tfz

DERIVATIVE = "(fun=None, *, has_aux=False, trainable=True, frozen=False, holomorphic=False)"
SIGNATURES = {
    "Packed": "(values)",
    "Trainer": (
        "(loss, model, optimizer, *, trainable=True, frozen=False, has_aux=False, state=None, "
        "donate=True, trace=False, via=(), masters=True, check_finite=True)"
    ),
    "apply_updates": "(model, updates)",
    "assert_frozen": "(before, after, spec=True)",
    "at": "(getter, *, optional=False)",
    "bounded": "(spec, low=None, high=None)",
    "combined": "(fun)",
    "groups": "(optimizers, rest=None)",
    "low_rank": "(spec, rank, *, in_axis, key, alpha=None, stacked=0)",
    "LowRank": "(down, up)",
    "mapped": "(spec, forward, inverse)",
    "adapted": "(spec, init, apply, *, key=None, stacked=0)",
    "derived": "(spec, fun)",
    "split": "(model, *, trainable=True, frozen=False, via=(), masters=True)",
    "tied": "(*specs, scalar=False)",
    "combine": "(*pytrees, is_leaf=None)",
    "diagnose": "(fun, tree, /, *args, has_aux=False, trainable=True, frozen=False, **kwargs)",
    "filter": "(pytree, filter_spec, inverse=False, replace=None, is_leaf=None)",
    "filter_grad": DERIVATIVE,
    "filter_hessian": DERIVATIVE,
    "filter_jacfwd": DERIVATIVE,
    "filter_jacrev": DERIVATIVE,
    "filter_jit": "(fun=None, *, donate='none', trace=False, **jit_kwargs)",
    "filter_optimizer": "(optimizer, *, trainable=True, frozen=False)",
    "filter_value_and_grad": DERIVATIVE,
    "instance": "(*types, optional=False)",
    "leaf": "(predicate)",
    "load_peft": "(folder, model, *, rename=None)",
    "load": (
        "(file, like=<omitted>, *, strict=True, require=False, only=True, cast=False, rename=None, "
        "rest=None)"
    ),
    "mask": "(m)",
    "nan_safe": "(fun=None, *, has_aux=False, subgradient=False)",
    "partition": "(pytree, filter_spec, replace=None, is_leaf=None)",
    "path": "(*patterns, optional=False)",
    "pin": "(tree, values, spec)",
    "plot": "(tree, *, trainable=True, frozen=False, via=(), max_rows=40)",
    "precompute": "(fun, params, rest, /, *args, **kwargs)",
    "filter_cond": "(pred, true_fun, false_fun, *operands)",
    "filter_scan": "(fun, init, xs=None, length=None, reverse=False, unroll=1)",
    "filter_vmap": (
        "(fun=None, *, in_axes=if_array(axis=0), out_axes=if_array(axis=0), axis_name=None, "
        "axis_size=None, **vmapkwargs)"
    ),
    "uncertainty": (
        "(model, *, residuals=None, nll=None, absolute_sigma=False, trainable=True, frozen=False, "
        "via=())"
    ),
    "quantized": "(spec, kind='nf4')",
    "ravel": "(tree, *, trainable=True, frozen=False, via=())",
    "save_peft": "(folder, params, rest, *, prefix='', embeddings=False, rename=None)",
    "save": "(file, tree, spec=is_array_like, *, metadata=None, rest=None)",
    "select": "(tree, spec)",
    "soft_add": (
        "(array, index, value, *, axis=0, width=0.75, exact=False, kernel='gaussian', mode='clip')"
    ),
    "soft_set": (
        "(array, index, value, *, axis=0, width=0.75, exact=False, kernel='gaussian', mode='clip')"
    ),
    "soft_take": (
        "(array, index, *, axis=0, width=0.75, exact=False, kernel='gaussian', mode='clip')"
    ),
    "soften": "(fun=None, *, width=None, threshold=None, trainable=True, frozen=False)",
    "stop_gradient": "(tree, spec=True)",
    "summary": "(tree, *, trainable=True, frozen=False, via=(), max_rows=40)",
    "Trainer.step": "(self, /, *args, **kwargs)",
    "Trainer.precompute": "(self, /, *args, **kwargs)",
    "Trainer.lower": "(self, /, *args, **kwargs)",
    "Trainer.fit": "(self, batches=None, steps=None, progress=True, callback=None, every=1)",
    "Trainer.evaluate": "(self, fun, /, *args, **kwargs)",
    "Trainer.replace": (
        "(self, *, model=None, params=None, optimizer=None, opt_state=None, state=None)"
    ),
    "Trainer.reselect": "(self, *, trainable=True, frozen=False, via=None, fresh=True)",
    "Trainer.save": "(self, file, whole=True)",
    "Unravel.__call__": "(self, vector, *, fill=None)",
    "Unravel.pack": "(self, tree)",
    "Trainer.restore": "(self, file)",
}
VALUES = {
    "Diagnosis",
    "Finding",
    "Precomputed",
    "Rest",
    "Rule",
    "Selection",
    "SelectionError",
    "Spec",
    "SpecLike",
    "Summary",
    "Uncertainty",
    "Unravel",
    "index",
    "is_array",
    "is_array_like",
    "is_inexact_array",
    "is_inexact_array_like",
    "is_parameter",
}


def test_exactly_the_pinned_names_are_public():
    pinned = VALUES | {name for name in SIGNATURES if "." not in name}
    assert set(tfz.__all__) == pinned
    names = vars(tfz).keys() - {"jaxtyping"}  # the tests' import hook adds it to each module
    assert {name for name in names if not name.startswith("_")} == pinned


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature_is_as_pinned(name):
    signature = inspect.signature(operator.attrgetter(name)(tfz))
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    assert str(inspect.Signature(bare)) == SIGNATURES[name]


def test_results_keep_their_public_attributes():
    x = jnp.zeros(2)
    report = tfz.diagnose(lambda x: jnp.sqrt(x).sum(), x)
    lowered = tfz.filter_jit(jnp.sum).lower(x)
    for value, attributes in [
        (tfz.select(x, True), "paths size"),
        (tfz.partition(x, tfz.index[0])[0], "values"),
        (tfz.ravel(x)[1], "names bounds pack log_det"),
        (tfz.split(x)[1], "bounds trainable via log_det"),
        (tfz.summary(x), "trainable frozen"),
        (lowered, "lowered as_text compile"),
        (lowered.compile(), "compiled"),
        (report, "findings value"),
        (report.findings[0], "kind paths operation file line repairable advice"),
        (
            tfz.Trainer(jnp.sum, x, optax.sgd(1.0)),
            "model state opt_state selection steps fallbacks params rest skipped",
        ),
    ]:
        assert set(attributes.split()) <= set(dir(value))
    assert issubclass(tfz.SelectionError, ValueError)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: jax.grad(tfz.nan_safe(jaxtyped(f, typechecker=beartype))),
        lambda f: jax.grad(jaxtyped(tfz.nan_safe(f), typechecker=beartype)),
        lambda f: (
            lambda w, x: tfz.Trainer(jaxtyped(f, typechecker=beartype), w, optax.sgd(1.0)).step(x)
        ),
    ],
)
def test_jaxtyping_catches_a_wrong_shape_through_nan_safe_and_the_trainer(wrap):
    def loss(w: Float[Array, " n"], x: Float[Array, " n"]) -> Float[Array, ""]:
        return jnp.sum(w * x)

    assert wrap(loss)(jnp.ones(2), jnp.ones(2)).sum() == 2
    with pytest.raises(TypeCheckError):
        wrap(loss)(jnp.ones(2), jnp.ones(1))
