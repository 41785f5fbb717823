"""PEFT adapters for weights that PyTorch ties, and that a checkpoint stores once."""

import json

import numpy as np
import pytest
import safetensors.numpy
from adapters import ROOT, ROWS, TABLE, factors, llama, lora, merged, moved, normal, read, write
from exact import assert_close, assert_same_bits

import treefreeze as tfz
from treefreeze._files import archive

T5 = {
    "shared.weight": normal(10, 4),
    "encoder.block.0.q.weight": normal(4, 4),
    "decoder.block.0.q.weight": normal(4, 4),
}
FLAN = T5 | {"lm_head.weight": normal(10, 4, seed=1)}
MARIAN = {"shared.weight": normal(10, 4), "encoder.layers.0.final_layer_norm.bias": normal(4)}
PLACES = ["decoder.embed_tokens", "encoder.embed_tokens", "shared"]
WITH_COPIES = T5 | {f"{name}.weight": normal(10, 4) for name in (*PLACES, "lm_head")}
BERT = {
    "bert.word_embeddings.weight": normal(10, 4),
    "cls.predictions.bias": normal(10),
    "cls.predictions.transform.weight": normal(4, 4),
    "cls.predictions.transform.bias": normal(4),
}
ROW = tfz.path("shared") & tfz.index[3]


@pytest.mark.parametrize(
    ("model", "trainable", "via", "keys"),
    [
        (T5, "shared", (), {f"shared.{ROWS}"}),
        (T5, ROW, (), {f"shared.{ROWS}"}),
        (FLAN, "shared", (), {f"{name}.weight" for name in PLACES}),
        (
            FLAN,
            "shared",
            lora("shared", in_axis=0),
            {key for name in PLACES for key in factors(name, embedding=True)},
        ),
        (
            BERT,
            "cls.predictions.bias",
            (),
            {"cls.predictions.bias", "cls.predictions.decoder.bias"},
        ),
        ({"shared.weight": normal(10, 4)}, "shared", lora("shared"), set(factors("shared"))),
    ],
)
def test_a_leaf_is_saved_for_each_place_that_reads_it(tmp_path, model, trainable, via, keys):
    params, rest = moved(model, trainable, via)
    tfz.save_peft(tmp_path, params, rest)
    assert read(tmp_path)[1].keys() == keys
    assert_same_bits(tfz.load_peft(tmp_path, model)[0], params)


@pytest.mark.parametrize(
    ("model", "trainable", "via", "message"),
    [
        (T5, "shared", lora("shared", in_axis=0), r'"shared.weight" only where it embeds'),
        (FLAN, ROW, (), r'rows to "lm_head.weight" too'),
        (MARIAN, "shared", (), r'Marian.*"lm_head.weight"'),
        (WITH_COPIES, "shared", (), r'through "decoder.embed_tokens.weight".*`tied`'),
        (
            BERT | {"cls.predictions.decoder.bias": normal(10)},
            "cls.predictions.bias",
            (),
            r'through "cls.predictions.decoder.bias".*`tied`',
        ),
    ],
)
def test_a_tie_that_peft_treats_differently_is_not_saved(tmp_path, model, trainable, via, message):
    with pytest.raises(ValueError, match=f"(?s){message}"):
        tfz.save_peft(tmp_path, *tfz.split(model, trainable=trainable, via=via))


def test_saving_warns_of_equal_tables_whose_rows_train_apart(tmp_path):
    model = llama() | {"lm_head.weight": llama()[f"{TABLE}.weight"].copy()}
    params, rest = tfz.split(model, trainable=tfz.path(TABLE, "lm_head") & tfz.index[3])
    params["lm_head.weight"] = tfz.Packed(normal(1, 4))
    with pytest.warns(UserWarning, match=r'"lm_head.weight" trains apart.*`tied`'):
        tfz.save_peft(tmp_path, params, rest)


NO_EFFECT = r'"shared.weight", which has no effect in PEFT'


@pytest.mark.parametrize(
    ("model", "tensors", "config", "message"),
    [
        (T5, factors("shared", 4, 10, embedding=True), {}, NO_EFFECT),
        (WITH_COPIES, {"shared.weight": normal(10, 4)}, {"modules_to_save": ["shared"]}, NO_EFFECT),
        (FLAN, factors(PLACES[1], 4, 10, embedding=True), {}, "in different ways"),
        (T5, {f"{PLACES[1]}.{ROWS}": normal(1, 4)}, {"trainable_token_indices": [3]}, "different"),
        (FLAN, {f"shared.{ROWS}": normal(1, 4)}, {"trainable_token_indices": [3]}, "not tied"),
    ],
)
def test_a_tie_that_peft_treats_differently_is_not_loaded(
    tmp_path, model, tensors, config, message
):
    with pytest.raises(ValueError, match=message):
        tfz.load_peft(write(tmp_path, tensors, **config), model)


def test_a_shared_table_from_an_earlier_release_loads_with_a_warning(tmp_path):
    table = normal(10, 4, seed=2)
    config = {"peft_type": "LORA", "modules_to_save": ["shared"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config), "utf-8")
    file, metadata = tmp_path / "adapter_model.safetensors", {"treefreeze.fan_in_fan_out": "{}"}
    archive.write(file, {f"{ROOT}shared.weight": table}, metadata)
    with pytest.warns(UserWarning, match=f"{NO_EFFECT}.*save it again"):
        assert_same_bits(merged(tmp_path, T5)["shared.weight"], table)


def test_a_stored_table_and_its_rows_reach_each_tied_copy(tmp_path):
    table, row = normal(10, 4, seed=2), normal(1, 4)
    tensors = {"shared.token_adapter.base_layer.weight": table, f"shared.{ROWS}": row}
    tuned = merged(write(tmp_path, tensors, trainable_token_indices=[3]), WITH_COPIES)
    for name in *PLACES, "lm_head":
        assert_close(tuned[f"{name}.weight"], np.concatenate([table[:3], row, table[4:]]))


def test_rows_of_the_encoders_copy_stay_there(tmp_path):
    write(tmp_path, {f"{PLACES[1]}.{ROWS}": normal(1, 4)}, trainable_token_indices={PLACES[1]: [3]})
    assert tfz.load_peft(tmp_path, WITH_COPIES)[1].trainable.paths == (f"{PLACES[1]}.weight",)


def test_the_equal_tables_of_two_towers_are_not_tied(tmp_path):
    model = {f"{tower}.wte.weight": normal(10, 4) for tower in "ab"}
    write(tmp_path, {f"a.wte.{ROWS}": normal(1, 4)}, trainable_token_indices={"a.wte": [3]})
    assert tfz.load_peft(tmp_path, model)[1].trainable.paths == ("a.wte.weight",)


@pytest.mark.parametrize(
    ("stored", "missing"),
    [
        (T5, {"lm_head.weight": normal(10, 4)}),
        (llama(head=False), {"output.kernel": normal(4, 10)}),
        (BERT, {"cls.predictions.decoder.bias": normal(10)}),
    ],
)
def test_load_names_a_leaf_that_a_checkpoint_leaves_out_as_tied(tmp_path, stored, missing):
    file, like, [name] = tmp_path / "model.safetensors", stored | missing, missing
    safetensors.numpy.save_file(stored, file)
    with pytest.warns(UserWarning, match=f'lacks "{name}".*copy that leaf'):
        tfz.load(file, like)
    tfz.load(file, like, only=~tfz.path(name))
    tfz.load(file, stored | {"classifier.weight": normal(2, 4)})
    tfz.save(file, stored)  # which holds just what was selected
    tfz.load(file, like)
