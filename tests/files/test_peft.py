"""PEFT adapters, held to the format by files that are written and read here by hand."""

import json
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from adapters import (
    BOTH_Q,
    KEY,
    Q0,
    Q1,
    ROWS,
    TABLE,
    factors,
    gpt2,
    llama,
    lora,
    merged,
    moved,
    normal,
    product,
    read,
    write,
)
from exact import assert_close, assert_same_bits
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from strategies import examples

import treefreeze as tfz

# Saving


@pytest.mark.parametrize("in_axis", [-1, -2])
def test_saved_factors_multiply_to_the_change_of_each_weight(tmp_path, in_axis):
    model = llama()
    params, rest = moved(model, "**.{q,up}.weight", lora("**.{q,up}", 3, in_axis, alpha=6))
    tfz.save_peft(tmp_path, params, rest)
    config, tensors = read(tmp_path)
    targets = [f"model.layers.{i}.{name}" for i in "01" for name in ("q", "up")]
    assert (config["peft_type"], config["r"], config["lora_alpha"]) == ("LORA", 3, 6)
    assert (config["target_modules"], config["fan_in_fan_out"]) == (targets, in_axis == -2)
    assert tensors.keys() == {f"{name}.lora_{x}.weight" for name in targets for x in "AB"}
    tuned = tfz.combine(params, rest)
    for name in targets:
        change = 2 * product(tensors, name)
        change = change.T if in_axis == -2 else change
        assert_close(tuned[f"{name}.weight"], model[f"{name}.weight"] + change)


def test_a_conv1d_is_saved_as_one_whichever_axis_was_its_input(tmp_path):
    model, name = gpt2(), "h.0.attn.c_proj"
    params, rest = moved(model, name, lora(name, in_axis=-1))
    tfz.save_peft(tmp_path, params, rest)
    config, tensors = read(tmp_path)
    assert config["fan_in_fan_out"]
    expected = model[f"{name}.weight"] + product(tensors, name).T
    assert_close(tfz.combine(params, rest)[f"{name}.weight"], expected)


def test_unusual_ranks_and_alphas_are_saved_as_patterns(tmp_path):
    via = [lora("**.up", 2, alpha=4), lora(Q1, 3, alpha=0.5)]
    tfz.save_peft(tmp_path, *moved(llama(), ["**.up", f"{Q1}.weight"], via))
    config, _ = read(tmp_path)
    assert (config["r"], config["rank_pattern"]) == (2, {Q1: 3})
    assert (config["lora_alpha"], config["alpha_pattern"]) == (4, {Q1: 0.5})


def test_a_pattern_is_anchored_only_if_its_name_ends_another(tmp_path):
    model = {f"{name}.weight": normal(4, 4) for name in ("q", "a.q", "b.q")}
    tfz.save_peft(tmp_path, *moved(model, True, [lora("q", alpha=5), lora("{a,b}.q")]))
    assert read(tmp_path)[0]["alpha_pattern"] == {"^q": 5}


def test_a_module_goes_whole_and_rows_go_as_tokens(tmp_path):
    model, rows = llama(), tfz.path(TABLE) & tfz.index[[7, 2]]
    params, rest = moved(model, rows | "model.norm.weight" | Q0, lora(Q0))
    tfz.save_peft(tmp_path, params, rest)
    config, tensors = read(tmp_path)
    assert (config["modules_to_save"], config["bias"]) == (["model.norm"], "lora_only")
    assert config["trainable_token_indices"] == {TABLE: [2, 7]}
    assert_same_bits(
        {key: value for key, value in tensors.items() if "lora" not in key},
        {
            f"{TABLE}.{ROWS}": params[f"{TABLE}.weight"].values,
            f"{Q0}.base_layer.bias": params[f"{Q0}.bias"],
            "model.norm.weight": params["model.norm.weight"],
            "model.norm.bias": model["model.norm.bias"],
        },
    )


def test_all_the_biases_go_without_their_weights(tmp_path):
    tfz.save_peft(tmp_path, *moved(llama(), "**.bias"))
    config, tensors = read(tmp_path)
    assert (config["bias"], config["modules_to_save"]) == ("all", None)
    assert tensors.keys() == {f"{Q0}.bias", f"{Q1}.bias", "model.norm.bias"}


def test_a_whole_embedding_that_may_be_tied_goes_as_all_of_its_rows(tmp_path):
    tfz.save_peft(tmp_path, *moved(llama(head=False), TABLE))
    assert read(tmp_path)[0]["trainable_token_indices"] == {TABLE: list(range(10))}
    tfz.save_peft(tmp_path, *moved(llama(), TABLE))
    assert read(tmp_path)[0]["modules_to_save"] == [TABLE]


@pytest.mark.parametrize("in_axis", [0, 1])
@pytest.mark.parametrize(("name", "spec"), [("codes", "codes"), ("wte", False)])
def test_an_embedding_is_saved_as_one_whichever_axis_is_its_input(tmp_path, name, spec, in_axis):
    model = {f"{name}.weight": normal(10, 4), "lm_head.weight": normal(10, 4, seed=1)}
    params, rest = moved(model, name, lora(name, in_axis=in_axis))
    tfz.save_peft(tmp_path, params, rest, prefix="body", embeddings=spec)
    _, tensors = read(tmp_path)
    assert tensors.keys() == {f"body.{name}.lora_embedding_{x}" for x in "AB"}
    expected = model[f"{name}.weight"] + product(tensors, f"body.{name}").T
    assert_close(tfz.combine(params, rest)[f"{name}.weight"], expected)


def test_saving_warns_where_peft_may_treat_a_tie_differently(tmp_path):
    with pytest.warns(UserWarning, match=r'embed_tokens.weight" only where it embeds.*train rows'):
        tfz.save_peft(tmp_path, *moved(llama(head=False), TABLE, lora(TABLE, in_axis=0)))
    model = llama()
    model["lm_head.weight"] = model[f"{TABLE}.weight"].copy()
    with pytest.warns(UserWarning, match=r'"lm_head.weight" is frozen.*`tied`'):
        tfz.save_peft(tmp_path, *moved(model, tfz.path(TABLE) & tfz.index[0]))


def test_a_target_whose_name_ends_another_does_not_take_that_too(tmp_path):
    model = {"q.weight": normal(4, 4), "block.q.weight": normal(4, 4)}
    tfz.save_peft(tmp_path, *moved(model, "q", lora("q")))
    assert read(tmp_path)[0]["target_modules"] == "q"  # a string must match in full


SMALL = {"a": {"weight": normal(4, 6), "gate": normal(4)}, "b": {"a": {"weight": normal(4)}}}


@pytest.mark.parametrize(
    ("model", "trainable", "via", "message"),
    [
        (
            SMALL,
            tfz.path("a.weight") & tfz.mask(np.eye(4, 6) > 0),
            (),
            r'"a.weight".*only 4.*`save`',
        ),
        (SMALL, tfz.path("a.weight") & tfz.index[:, 0], (), r'"a.weight".*whole rows'),
        (SMALL, tfz.path("a.gate") & tfz.index[0], (), r'"a.gate".*no masks'),
        (gpt2(), tfz.path("**.c_proj") & tfz.index[0], (), r'"h.0.attn.c_proj.weight".*no masks'),
        (SMALL, "a", lora("a"), r'"a.gate".*go whole.*not adapt "a"'),
        (SMALL, "a.gate", (), r'"a".*"b.a" too'),
        ({"w": normal(4)}, "w", (), r'"w".*in no module'),
        ({"a.kernel": normal(4, 4)}, "a", lora("a"), r'"a.kernel".*only a module\'s "weight"'),
        ({"a.weight": normal(3, 4, 4)}, "a", lora("a", stacked=1), r'"a.weight".*leaf for each'),
        ({"a.weight": normal(4, 2, 2)}, "a", lora("a", 2, (-1,)), r'"a.weight".*in_axis=\(1, 2\)'),
        ({"wte.weight": normal(4)}, "wte", (), r'"wte.weight".*`embeddings`'),
        ({"a.b": normal(4), "a": {"b": normal(4)}}, True, (), r'"a.b".*several leaves'),
    ],
)
def test_what_peft_cannot_express_is_refused_by_name(tmp_path, model, trainable, via, message):
    params, rest = tfz.split(model, trainable=trainable, via=via)
    with pytest.raises(ValueError, match=f"(?s)Cannot save {message}"):
        tfz.save_peft(tmp_path / "adapter", params, rest)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("trainable", "via", "kind"),
    [
        (f"{Q0}.weight", lora(Q0), "LowRank"),
        (tfz.path(f"{Q0}.weight") & tfz.index[0], (), "Packed"),
    ],
)
def test_a_split_of_params_is_refused(tmp_path, trainable, via, kind):
    params, _ = tfz.split(llama(), trainable=trainable, via=via)
    with pytest.raises(ValueError, match=f'(?s)"{Q0}.weight".*{kind}.*`via`'):
        tfz.save_peft(tmp_path, *tfz.split(params))


def test_wrong_arguments_leave_an_older_adapter_as_it_was(tmp_path):
    params, rest = moved(llama(), Q0, lora(Q0))
    tfz.save_peft(tmp_path, params, rest)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="does not belong to this `rest`"):
        tfz.save_peft(tmp_path, llama(), rest)
    with pytest.raises(TypeError, match="Expected the `rest`"):
        tfz.save_peft(tmp_path, params, llama())
    with pytest.raises(TypeError, match="prefix"):
        tfz.save_peft(tmp_path, params, rest, prefix=None)
    with pytest.raises(tfz.SelectionError, match="wte"):
        tfz.save_peft(tmp_path, params, rest, embeddings="wte")
    with pytest.raises(TypeError, match="it is traced"):
        jax.eval_shape(lambda p: tfz.save_peft(tmp_path, p, rest), params)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


# Loading


@pytest.mark.parametrize(
    ("config", "scales"),
    [
        ({}, (3, 3)),
        ({"use_rslora": True}, (6 / 2**0.5, 6 / 2**0.5)),
        ({"alpha_pattern": {"1.q": 1, "q": 4}}, (2, 0.5)),  # the first that matches
        ({"alpha_pattern": {"ayers.1.q": 1, "^layers.0.q": 1}}, (3, 3)),  # neither does
        ({"init_lora_weights": "Gaussian"}, (3, 3)),
        ({"r": 5, "rank_pattern": {r"\d\.q": 2}}, (3, 3)),
        ({"lora_dropout": 0.1, "use_dora": False, "new": None, "loftq_config": {}}, (3, 3)),
    ],
)
def test_loaded_factors_have_the_scale_of_the_config(tmp_path, config, scales):
    model = llama()
    write(tmp_path, BOTH_Q, target_modules=["q"], **config)
    expected = {
        f"{name}.weight": model[f"{name}.weight"] + scale * product(BOTH_Q, name)
        for name, scale in zip((Q0, Q1), scales, strict=True)
    }
    assert_close(merged(tmp_path, model), model | expected)


@pytest.mark.parametrize(("flag", "head"), [(True, False), (False, True), (False, False)])
def test_a_square_conv1d_is_transposed_whatever_the_flag_says(tmp_path, flag, head):
    tensors = factors("h.0.attn.c_proj") | (factors("lm_head", 10) if head else {})
    model, name = gpt2(), "h.0.attn.c_proj.weight"
    tuned = merged(write(tmp_path, tensors, fan_in_fan_out=flag), model)
    assert_close(tuned[name], model[name] + 3 * product(tensors, "h.0.attn.c_proj").T)


def test_a_square_weight_is_refused_if_the_others_contradict_the_flag(tmp_path):
    write(tmp_path, factors(Q0) | factors("model.layers.0.up", 6), fan_in_fan_out=True)
    with pytest.raises(ValueError, match=r'q.weight" is square.*"fan_in_fan_out"'):
        tfz.load_peft(tmp_path, llama())


def test_the_flag_does_not_transpose_a_linear_layer(tmp_path):
    write(tmp_path, factors(Q0), fan_in_fan_out=True)
    with pytest.raises(ValueError, match=r'q.weight" is square.*"fan_in_fan_out"'):
        tfz.load_peft(tmp_path, llama())
    model = {name: x for name, x in llama().items() if "bias" not in name}  # so not a Conv1D
    expected = model[f"{Q0}.weight"] + 3 * product(BOTH_Q, Q0)
    assert_close(merged(tmp_path, model)[f"{Q0}.weight"], expected)


def test_a_square_linear_layer_is_saved_as_one_whichever_axis_was_its_input(tmp_path):
    model, name = llama(), f"{Q0}.weight"
    params, rest = moved(model, name, lora(name, in_axis=-2))
    tfz.save_peft(tmp_path, params, rest)
    config, tensors = read(tmp_path)
    assert not config["fan_in_fan_out"]
    assert_close(tfz.combine(params, rest)[name], model[name] + product(tensors, Q0))
    assert_same_bits(tfz.load_peft(tmp_path, model)[0], params)


@pytest.mark.parametrize("flag", [False, True])
def test_a_linear_layer_with_the_name_of_a_conv1d_is_not_transposed(tmp_path, flag):
    model, name = {name: x.T for name, x in gpt2().items()}, "h.0.attn.c_proj"
    tensors = factors(name)
    expected = model[f"{name}.weight"] + 3 * product(tensors, name)
    write(tmp_path, tensors, fan_in_fan_out=flag)
    assert_close(merged(tmp_path, model)[f"{name}.weight"], expected)


def test_modules_rows_and_biases_train_and_other_tensors_only_replace(tmp_path):
    model, rows, table = llama(), normal(2, 4, seed=5), normal(10, 4, seed=6)
    whole = {"model.norm.weight": normal(4), "model.norm.bias": normal(4), "lm_head.weight": table}
    tensors = {**factors(Q0), f"{Q0}.base_layer.bias": normal(4), f"{TABLE}.{ROWS}": rows, **whole}
    options = {"modules_to_save": ["norm"], "trainable_token_indices": [7, 2], "bias": "lora_only"}
    params, rest = tfz.load_peft(write(tmp_path, tensors, **options), model)
    trainable = (tfz.path(TABLE) & tfz.index[[2, 7]]) | "model.norm" | Q0
    assert rest.trainable == tfz.select(model, trainable)
    expected = llama() | whole | {f"{Q0}.bias": normal(4)}
    expected[f"{TABLE}.weight"][[7, 2]] = rows
    expected[f"{Q0}.weight"] += 3 * product(tensors, Q0)
    assert_close(tfz.combine(params, rest), expected)
    assert_same_bits(model, llama())


def test_a_bfloat16_model_keeps_its_dtype_and_params_keep_all_the_stored_bits(tmp_path):
    model = {name: jnp.asarray(x, jnp.bfloat16) for name, x in llama().items()}
    tensors = {**factors(Q0), "lm_head.weight": normal(10, 4)}
    params, rest = tfz.load_peft(write(tmp_path, tensors, modules_to_save=["lm_head"]), model)
    assert_same_bits(params[f"{Q0}.weight"].down, tensors[f"{Q0}.lora_A.weight"].T)
    assert_same_bits(params["lm_head.weight"], tensors["lm_head.weight"])
    assert {x.dtype.name for x in tfz.combine(params, rest).values()} == {"bfloat16"}


def test_loaded_values_keep_the_models_sharding(tmp_path):
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:2]), ("x",)), PartitionSpec("x"))
    tensors = {**factors(Q0), "lm_head.weight": normal(10, 4)}
    write(tmp_path, tensors, modules_to_save=["lm_head"])
    params, rest = tfz.load_peft(tmp_path, jax.device_put(llama(), sharding))
    assert params["lm_head.weight"].sharding == sharding
    assert_close(jax.jit(tfz.combine)(params, rest), merged(tmp_path, llama()))


@pytest.mark.parametrize(
    "rename", [lambda name: name.removeprefix("model."), lambda name: f"params/{name}"]
)
def test_names_may_differ_by_one_prefix(tmp_path, rename):
    write(tmp_path, BOTH_Q | factors("lm_head", 10), target_modules=["q", "lm_head"])
    expected = {rename(name): x for name, x in merged(tmp_path, llama()).items()}
    assert_same_bits(merged(tmp_path, {rename(n): x for n, x in llama().items()}), expected)


def test_a_tied_head_that_mirrors_the_embedding_needs_no_leaf(tmp_path):
    model, tensors = llama(head=False), factors(TABLE, 4, 10, embedding=True)
    a, b = tensors.values()
    mirror = {"lm_head.lora_A.weight": b.T, "lm_head.lora_B.weight": a.T}
    tuned = merged(write(tmp_path, tensors | mirror), model)
    assert_close(tuned[f"{TABLE}.weight"], model[f"{TABLE}.weight"] + 3 * (b @ a).T)
    with pytest.warns(UserWarning, match="only where it embeds the input"):
        tfz.load_peft(write(tmp_path, tensors), model)
    tensors = dict.fromkeys([f"{TABLE}.weight", "lm_head.weight"], normal(10, 4, seed=7))
    params, _ = tfz.load_peft(write(tmp_path, tensors, modules_to_save=[TABLE]), model)
    assert_same_bits(jax.tree.leaves(params), [normal(10, 4, seed=7)])


STACKED = {"model.layers.q.weight": normal(2, 4, 4)}
TWO_TOWERS = {f"{tower}.{name}": x for tower in "ab" for name, x in llama().items()}
TOKEN_ROWS = {f"{TABLE}.{ROWS}": normal(1, 4)}


@pytest.mark.parametrize(
    ("model", "tensors", "config", "message"),
    [
        (llama(width=5), BOTH_Q, {}, r'0.q.weight": .*\(4, 4\).*float32\[5, 5\].*Pass the model'),
        (llama(layers=1), BOTH_Q, {}, r'not in the model: "model.layers.1.q.weight".*Pass the'),
        (llama(3), BOTH_Q, {"target_modules": ["q"]}, r'"model.layers.2.q.weight".*Pass the'),
        (llama(), BOTH_Q, {"modules_to_save": ["norm"]}, r'"model.norm.weight".*no tensors'),
        (gpt2(), BOTH_Q, {}, r'"model.layers.0.q.weight".*other leaves: "h.0.attn.c_attn.weight"'),
        (STACKED, BOTH_Q, {}, "a leaf for each layer"),
        (TWO_TOWERS, BOTH_Q, {}, "not in the model"),
        ({"q.weight": normal(4, 4)}, factors(Q0), {}, "not in the model"),
        (llama(), {"lm_head.weight": normal(12, 4)}, {}, r'"lm_head.weight".*\[12, 4\].*\[10, 4\]'),
        (llama(), TOKEN_ROWS, {"trainable_token_indices": [10]}, r'tokens.weight".*row 10'),
        (llama(), TOKEN_ROWS, {"trainable_token_indices": [1, 2]}, r'tokens.weight".*lists 2'),
        (llama(), BOTH_Q, {"trainable_token_indices": [1]}, "has no rows"),
        (llama(), BOTH_Q, {"lora_alpha": 3.3e38, "use_rslora": True}, r'0.q.weight".*overflow'),
        (llama(), BOTH_Q, {"r": 4}, r'0.q.weight".*rank 2.*says 4'),
        (llama(), {f"{Q0}.lora_A.weight": normal(2, 4)}, {}, r'0.q.weight".*not two factors'),
        (llama(), BOTH_Q | {f"{Q0}.lora_B.weight": normal(4)}, {}, "not two factors"),
        (llama(), BOTH_Q | {f"{Q0}.lora_magnitude_vector": normal(4)}, {}, "lora_magnitude"),
        (llama() | {f"{Q0}.weight": np.ones((4, 4), np.int8)}, BOTH_Q, {}, "floating point"),
        (llama(head=False), factors("lm_head", 10), {}, r'"lm_head.weight".*a leaf for each'),
        (
            llama(head=False),
            {f"lm_head.{ROWS}": normal(1, 4)},
            {"trainable_token_indices": {"lm_head": [1]}},
            "in different ways",
        ),
        (
            llama(head=False),
            factors(TABLE, 4, 10, embedding=True),
            {"task_type": "CAUSAL_LM"},
            r'only where it embeds.*"lm_head.weight" of its own',
        ),
    ],
)
def test_an_adapter_for_another_model_is_refused_by_name(tmp_path, model, tensors, config, message):
    with pytest.raises(ValueError, match=f"(?s)does not fit this dict.*{message}"):
        tfz.load_peft(write(tmp_path, tensors, **config), model)


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["q"], "layers_to_transform": 0},
        {"target_modules": ["q"], "exclude_modules": ["1.q"]},
        {"target_modules": r".*0\.q"},
        {"target_modules": ["q"], "layers_to_transform": [0], "layers_pattern": "layers"},
        {"target_modules": ["q", Q0], "layers_to_transform": [5]},  # a full name needs no layer
    ],
)
def test_layers_that_the_config_leaves_out_get_no_factors(tmp_path, config):
    tensors = BOTH_Q | {f"{Q1}.base_layer.bias": normal(4)}
    with pytest.warns(UserWarning, match=f'does not target "{Q1}".*"target_modules"'):
        _, rest = tfz.load_peft(write(tmp_path, tensors, bias="lora_only", **config), llama())
    assert rest.trainable.paths == (f"{Q0}.weight",)
    _, rest = tfz.load_peft(write(tmp_path, factors(Q0), **config), llama())
    assert rest.trainable.paths == (f"{Q0}.weight",)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("peft_type", "IA3"),
        ("use_dora", True),
        ("layer_replication", [[0, 2]]),
        ("an_option_of_next_year", {"on": True}),
        ("init_lora_weights", "pissa_niter_4"),
        ("r", "2"),
        ("r", None),
        ("lora_alpha", float("nan")),
        ("lora_alpha", 1e200),
        ("alpha_pattern", {"q": -(10**50)}),
        ("layers_pattern", ["("]),
        ("use_rslora", "false"),
        ("bias", ["all"]),
        ("rank_pattern", {"(": 2}),
        ("target_modules", "*.q"),
        ("trainable_token_indices", [1, 1]),
    ],
)
def test_an_option_that_cannot_be_followed_is_refused_by_name(tmp_path, option, value):
    with pytest.raises(ValueError, match=f'adapter_config.json".*"{option}"'):
        tfz.load_peft(write(tmp_path, BOTH_Q, **{option: value}), llama())


def test_an_adapter_whose_config_leaves_out_all_of_it_is_refused(tmp_path):
    with pytest.raises(ValueError, match=f'changes nothing.*"{Q0}"'):
        tfz.load_peft(write(tmp_path, BOTH_Q, target_modules=["k"]), llama())


def test_the_spare_copies_of_a_whole_module_are_skipped(tmp_path):
    new, old = normal(10, 4, seed=7), normal(10, 4, seed=8)
    keys = {"weight": new, "modules_to_save.weight": new, "original_module.weight": old}
    write(tmp_path, {f"lm_head.{key}": x for key, x in keys.items()}, modules_to_save=["lm_head"])
    assert_same_bits(jax.tree.leaves(tfz.load_peft(tmp_path, llama())[0]), [new])


def test_a_config_from_a_windows_editor_loads_and_a_damaged_one_does_not(tmp_path):
    expected, file = merged(write(tmp_path, BOTH_Q), llama()), tmp_path / "adapter_config.json"
    text = file.read_text("utf-8")
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_text(text.replace(", ", ",\r\n"), encoding)
        assert_same_bits(merged(tmp_path, llama()), expected)
    for damaged in (text[:-1], "[]", "", text.replace("{", '{"lora_alpha": 1, ')):
        file.write_text(damaged, "utf-8")
        with pytest.raises(ValueError, match=r'adapter_config.json" is not'):
            tfz.load_peft(tmp_path, llama())


def test_a_folder_that_is_no_adapter_says_what_it_lacks(tmp_path):
    with pytest.raises(FileNotFoundError, match="snapshot_download"):
        tfz.load_peft(tmp_path / "someone" / "adapter", llama())
    with pytest.raises(FileNotFoundError, match=r"missing.*adapter_config.json"):
        tfz.load_peft(tmp_path, llama())
    with pytest.raises(ValueError, match="holds no tensors"):
        tfz.load_peft(write(tmp_path, {}), llama())
    with pytest.raises(NotADirectoryError, match="folder, not a file"):
        tfz.load_peft(tmp_path / "adapter_config.json", llama())
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="safe_serialization=True"):
        tfz.load_peft(tmp_path, llama())


# Both ways


@examples(15)
@given(
    layers=st.dictionaries(
        st.sampled_from([f"model.layers.{i}.{name}.weight" for i in "01" for name in ("q", "up")]),
        st.tuples(st.integers(1, 2), st.sampled_from([0, 1]), st.sampled_from([None, 0.3, 16])),
        min_size=1,
    ),
    others=st.sets(st.sampled_from(["**.bias", f"{Q0}.bias", "model.norm.weight", "lm_head"])),
    rows=st.sampled_from([[], [9, 0], list(range(10))]),
    prefix=st.sampled_from(["", "language_model."]),
)
def test_a_saved_adapter_loads_as_the_same_model(tmp_path_factory, layers, others, rows, prefix):
    via = [lora(name, rank, axis, alpha=alpha) for name, (rank, axis, alpha) in layers.items()]
    model, folder = llama(), tmp_path_factory.mktemp("adapter")
    params, rest = moved(
        model, tfz.path(*layers, *others) | (tfz.path(TABLE) & tfz.index[rows]), via
    )
    tfz.save_peft(folder, params, rest, prefix=prefix)
    assert_same_bits(merged(folder, model), tfz.combine(params, rest))


def test_rename_gives_the_leaves_their_names_in_pytorch(tmp_path):
    model = {"blocks/0/query": normal(6, 4), "out": normal(3, 6), "step": np.int32(0), "act": abs}
    rename = {"blocks/0/query": "layers.0.q.weight", "out": "head.weight"}.get
    params, rest = moved(model, ["blocks", "out"], lora("blocks"))
    tfz.save_peft(tmp_path, params, rest, prefix="model.", rename=rename)
    assert read(tmp_path)[1].keys() == {*factors(Q0), "model.head.weight"}
    assert_same_bits(tfz.load_peft(tmp_path, model, rename=rename)[0], params)
    with pytest.raises(ValueError, match=r"(?s)not in the model.*`rename`"):
        tfz.load_peft(tmp_path, model)
    with pytest.raises(ValueError, match=r'"out".*`rename` gives it no name'):
        tfz.save_peft(tmp_path, params, rest, rename={"blocks/0/query": "q.weight"}.get)
    with pytest.raises(ValueError, match=r'turns both "blocks/0/query" and "out"'):
        tfz.load_peft(tmp_path, model, rename=lambda name: "q.weight")


def test_tensors_load_under_their_own_config_even_if_it_is_edited(tmp_path):
    model, name, file = llama(), f"{Q0}.weight", tmp_path / "adapter_config.json"
    older = [(write(tmp_path, factors(Q0)) / file.name).read_bytes()]
    tfz.save_peft(tmp_path, *moved(model, name, lora(Q0, alpha=8)))
    older.append(file.read_bytes())
    tfz.save_peft(tmp_path, *moved(model, name, lora(Q0, alpha=2)))
    config, tensors = read(tmp_path)
    file.write_text(json.dumps(config | {"lora_alpha": 4}), "utf-8")
    assert_close(merged(tmp_path, model)[name], model[name] + 2 * product(tensors, Q0))
    for content in older:  # as a crash between the two renames leaves it
        file.write_bytes(content)
        with pytest.raises(ValueError, match=r"(?s)from different saves.*Save the adapter again"):
            tfz.load_peft(tmp_path, model)


MOE = "model.layers.0.block_sparse_moe"
EXPERTS = {f"{MOE}.experts.{i}.w{j}.weight": normal(4, 4) for i in "01" for j in "123"}
MIXTRAL = EXPERTS | {f"{MOE}.gate.weight": normal(2, 4)}


def test_experts_are_also_targeted_by_the_names_that_they_have_once_fused(tmp_path):
    tfz.save_peft(tmp_path, *moved(MIXTRAL, True, lora(True)))
    fused = {f"model.layers.0.mlp.{x}" for x in ("gate", "experts.w1", "experts.w2", "experts.w3")}
    own = {name.removesuffix(".weight") for name in MIXTRAL}
    assert set(read(tmp_path)[0]["target_modules"]) == own | fused


@pytest.mark.parametrize(
    ("spec", "via", "odd"),
    [
        ("**.experts.0", lora(True), "1.w1"),
        ("**.{w1,w3}", lora(True), "0.w2"),
        ("**.experts", [lora("**.{w1,w2}"), lora("**.w3", alpha=1)], "0.w3"),
    ],
)
def test_saving_warns_of_experts_that_cannot_be_fused(tmp_path, spec, via, odd):
    with pytest.warns(UserWarning, match=f'fuses experts: "{MOE}.experts.{odd}" lacks'):
        tfz.save_peft(tmp_path, *moved(MIXTRAL, spec, via))


def test_other_rules_are_saved_as_the_models_values(tmp_path):
    model = llama() | {"model.norm.weight": np.ones(4, np.float32)}
    params, rest = moved(model, "model.norm", tfz.mapped("model.norm.weight", jnp.exp, jnp.log))
    tfz.save_peft(tmp_path, params, rest)
    assert_close(read(tmp_path)[1]["model.norm.weight"], np.exp(params["model.norm.weight"]))


def test_an_equinox_model_with_a_convolution_comes_back(tmp_path):
    model = {"conv": eqx.nn.Conv2d(3, 5, (2, 3), key=KEY), "mlp": eqx.nn.MLP(4, 3, 4, 1, key=KEY)}
    via = [lora("conv.weight", in_axis=(1, 2, 3)), lora("mlp.**.weight")]
    params, rest = moved(model, "**.weight", via)
    tfz.save_peft(tmp_path, params, rest)
    shapes = [read(tmp_path)[1][f"conv.lora_{x}.weight"].shape for x in "AB"]
    assert shapes == [(2, 3, 2, 3), (5, 2, 1, 1)]
    assert_same_bits(merged(tmp_path, model), tfz.combine(params, rest))


class Table(nnx.Module):
    def __init__(self, weight):
        self.weight = weight


class Tied(nnx.Module):
    def __init__(self):
        shared = nnx.Param(jnp.asarray(normal(10, 4)))
        self.lm_head, self.wte = Table(shared), Table(shared)


@pytest.mark.parametrize(
    ("trainable", "via", "keys"),
    [
        (tfz.index[3], (), {f"wte.{ROWS}"}),
        (True, (), {"lm_head.weight", "wte.weight"}),
        (True, lora(True, in_axis=0), {*factors("lm_head"), *factors("wte", embedding=True)}),
    ],
)
def test_a_shared_variable_changes_at_both_places_and_stays_shared(tmp_path, trainable, via, keys):
    params, rest = moved(Tied(), trainable, via)
    tfz.save_peft(tmp_path, params, rest)
    assert read(tmp_path)[1].keys() == keys
    tuned = merged(tmp_path, Tied())
    assert tuned.lm_head.weight is tuned.wte.weight
    assert_close(tuned.wte.weight[...], tfz.combine(params, rest).wte.weight[...])


def test_a_shared_variable_refuses_an_adapter_for_one_of_its_places(tmp_path):
    with pytest.raises(ValueError, match=r'"lm_head.weight" and "wte.weight" in different ways'):
        tfz.load_peft(write(tmp_path, factors("lm_head", 10)), Tied())


@pytest.mark.sample(0)
def test_neither_imports_pytorch(tmp_path):
    for name in ("torch", "peft", "transformers"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')", "utf-8")
    write(tmp_path, factors("q"))
    program = (
        "import numpy, treefreeze as tfz\n"
        "tfz.save_peft('again', *tfz.load_peft('.', {'q.weight': numpy.ones((4, 4), 'f')}))"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=600)
    assert_same_bits(read(tmp_path / "again")[1], factors("q"))


@pytest.mark.parametrize("first", ["a", "c"], ids=["factors", "in full"])
def test_what_a_trainer_learnt_before_reselect_is_not_lost_in_silence(first, tmp_path):
    model = {f"{name}.weight": jnp.eye(3) for name in "abc"}
    lora = tfz.low_rank(["a", "b"], 1, in_axis=-1, key=jax.random.key(0))

    def loss(model):
        return sum(jnp.sum(weight**2) for weight in model.values())

    def export():
        tfz.save_peft(tmp_path, trainer.params, trainer.rest)
        return tfz.combine(*tfz.load_peft(tmp_path, model))

    trainer = tfz.Trainer(loss, model, optax.sgd(0.1), trainable=[first, "b"], via=lora)
    trainer.step()
    trainer.reselect(trainable=[first, "b"])
    trainer.step()
    assert_close(export(), trainer.model)
    trainer.reselect(trainable="b")
    with pytest.warns(UserWarning, match=f'"{first}.weight" was trained.*with no rule'):
        export()
    trainer.reselect(trainable=[first, "b"], via=tfz.low_rank("b", 1, in_axis=-1, key=KEY))
    assert_close(export(), trainer.model)


@pytest.mark.parametrize("has_factors", [False, True])
def test_a_selection_that_never_took_a_step_leaves_nothing_to_lose(has_factors, tmp_path):
    def make():
        options = {"trainable": "a", "via": lora("a") if has_factors else ()}
        return tfz.Trainer(lambda m: m["b.weight"].sum(), model, optax.sgd(0.1), **options)

    model = {"a.weight": jnp.eye(3), "b.weight": jnp.eye(3)}
    trainer, restored = make(), make()
    trainer.reselect(trainable="b")
    trainer.step()
    trainer.save(tmp_path / "run", whole=False)
    restored.restore(tmp_path / "run")
    for each in trainer, restored:
        tfz.save_peft(tmp_path, each.params, each.rest)
        assert_close(merged(tmp_path, model), trainer.model)
