"""An Optax mask sees the trained part of a leaf packed, and may answer wrongly for it."""

import jax
import jax.numpy as jnp
import optax
import pytest

import treefreeze as tfz

MODEL = {"embedding": jnp.ones((4, 2)), "kernel": jnp.ones((2, 2))}
ROWS = tfz.path("kernel") | (tfz.path("embedding") & tfz.index[:2])
POINTS = tfz.path("kernel") | (tfz.path("embedding") & tfz.index[[0, 1], [0, 1]])


def by_last_key(params):
    return jax.tree.map_with_path(lambda path, _: "embedding" not in str(path[-1]), params)


def by_rank(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def make(optimizer, trainable):
    return tfz.Trainer(lambda m: 0 * m["kernel"].sum(), MODEL, optimizer, trainable=trainable)


def adamw(mask):
    return optax.adamw(1.0, weight_decay=0.5, mask=mask)


WRAPPED = {
    "adamw": adamw,
    "chained": lambda mask: optax.apply_if_finite(optax.chain(optax.clip(1.0), adamw(mask)), 1),
    "injected": lambda mask: optax.inject_hyperparams(optax.adamw, "mask")(1.0, mask=mask),
    "accumulated": lambda mask: optax.MultiSteps(adamw(mask), 2),
    "partition": lambda mask: optax.partition({True: adamw(None), False: optax.sgd(1.0)}, mask),
    "in a partition": lambda mask: optax.partition(
        {0: adamw(mask)}, lambda params: jax.tree.map(lambda _: 0, params)
    ),
    "in a group": lambda mask: tfz.groups({"kernel": optax.sgd(1.0), True: adamw(mask)}),
}


@pytest.mark.parametrize("wrap", WRAPPED)
@pytest.mark.parametrize(("mask", "trainable"), [(by_last_key, ROWS), (by_rank, POINTS)])
def test_a_mask_that_mistakes_a_packed_leaf_points_to_groups(mask, trainable, wrap):
    with pytest.warns(UserWarning, match=r'part of "embedding" otherwise.*groups'):
        make(WRAPPED[wrap](mask), trainable)


def test_it_warns_after_reselect_and_in_filter_optimizer_too():
    trainer = make(adamw(by_last_key), True)
    with pytest.warns(UserWarning, match='"embedding"'):
        trainer.reselect(trainable=ROWS)
    with pytest.warns(UserWarning, match='"embedding"'):
        tfz.filter_optimizer(adamw(by_last_key), trainable=ROWS).init(MODEL)


@pytest.mark.parametrize(
    ("optimizer", "first_row"),
    [
        (adamw(by_rank), 0.5),
        (adamw(lambda p: {"embedding": False, "kernel": True}), 1),
        (tfz.groups({"embedding": optax.adam(1.0), True: adamw(by_last_key)}), 1),
    ],
)
def test_a_mask_that_answers_as_for_the_whole_leaf_gets_no_warning(optimizer, first_row):
    trainer = make(optimizer, ROWS)
    trainer.step()
    assert (trainer.model["embedding"][0, 0], trainer.model["kernel"][0, 0]) == (first_row, 0.5)
