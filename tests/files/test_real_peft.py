"""Adapters that go to and from the real PEFT give the same outputs on both sides.

These need PyTorch, in an environment of their own: `pip install -e ".[test,peft]"`.
"""

import copy
import importlib
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treefreeze as tfz

pytestmark = pytest.mark.download

TOKENS = np.array([[464, 1200, 7, 30000, 42, 7, 9000, 1200, 13, 42, 464, 5]])
ROWS = [1200, 7, 42]  # not in order
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def peft():
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("peft", reason='needs pip install ".[peft]"')


@pytest.fixture(scope="module")
def torch(peft):
    return importlib.import_module("torch")


class Pair:
    """A pretrained model in float32, as the examples' JAX code and as transformers has it."""

    def __init__(self, name):
        import torch
        import transformers

        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(Path(__file__).parents[2] / "examples")
            self.code = importlib.import_module(name)
        self.model = jax.tree.map(lambda x: x.astype(jnp.float32), self.code.load())
        self.arrange = getattr(self.code, "stack", dict)
        self.logits = jax.jit(self.code.logits)
        with warnings.catch_warnings(action="ignore"):
            self.torch_model = transformers.AutoModelForCausalLM.from_pretrained(
                self.code.REPOSITORY, dtype=torch.float32
            )
        self.base_loss = self.ours(self.model)[0]

    def loss(self, model):
        return self.code.loss(self.arrange(model), TOKENS)

    def ours(self, model):
        logits = self.logits(self.arrange(model), TOKENS[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:]).mean(), logits

    def assert_agree(self, params, rest, adapted):
        import torch

        loss, logits = self.ours(tfz.combine(params, rest))
        with torch.no_grad():
            theirs = adapted.eval()(input_ids=torch.tensor(TOKENS), labels=torch.tensor(TOKENS))
        assert abs(loss - self.base_loss) > 0.02
        np.testing.assert_allclose(loss, theirs.loss, atol=2e-4)
        np.testing.assert_allclose(logits, theirs.logits[:, :-1], atol=5e-3)


@pytest.fixture(scope="module")
def smollm2(peft):
    return Pair("smollm2")


@pytest.fixture(scope="module")
def gpt2(peft):
    return Pair("gpt2")


def trained(pair, trainable, via):
    params, rest = tfz.split(pair.model, trainable=trainable, via=via)
    gradient, optimizer = jax.jit(jax.grad(tfz.combined(pair.loss))), optax.adam(1e-3)
    state = optimizer.init(params)
    for _ in range(2):  # `down` gets its first gradient in the second
        updates, state = optimizer.update(gradient(params, rest), state)
        params = optax.apply_updates(params, updates)
    return params, rest


def in_peft(peft, model, folder):
    """PEFT only warns of an adapter that does not fit, and a warning fails these tests."""
    return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder)


def from_peft(peft, torch, model, folder, save=None, **options):
    """An adapter in which all that trains has moved."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**options))
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.02 * torch.randn_like(parameter)
        adapted.save_pretrained(folder, save_embedding_layers=bool(save))
    return adapted


def test_peft_runs_our_linear_adapter_with_modules_and_rows(peft, smollm2, tmp_path):
    attention, mlp = tfz.path("**.{q,v}_proj"), tfz.path("model.layers.{1,29}.mlp.down_proj")
    via = [
        tfz.low_rank(attention, 4, in_axis=-1, key=KEY, alpha=8),
        tfz.low_rank(mlp, 2, in_axis=-1, key=KEY, alpha=2.5),
    ]
    rows = tfz.path("**.embed_tokens") & tfz.index[ROWS]
    trainable = attention | mlp | rows | "model.norm" | "model.layers.2.input_layernorm"
    params, rest = trained(smollm2, trainable, via)
    tfz.save_peft(tmp_path, params, rest)
    smollm2.assert_agree(params, rest, in_peft(peft, smollm2.torch_model, tmp_path))


def test_peft_runs_our_conv1d_adapter_from_names_without_their_prefix(peft, gpt2, tmp_path):
    layers, table = tfz.path("**.attn.{c_attn,c_proj}.weight"), tfz.path("**.wpe")
    rows = tfz.path("**.wte") & tfz.index[ROWS]
    trainable = layers | table | rows | "**.ln_f.weight" | "**.h.0.attn.c_attn.bias" | "**.5.mlp"
    lora = tfz.low_rank(layers | table, 4, in_axis=-2, key=KEY, alpha=16)
    params, rest = trained(gpt2, trainable, lora)

    def short(tree):
        return {name.removeprefix("transformer."): leaf for name, leaf in tree.items()}

    _, short_rest = tfz.split(short(gpt2.model), trainable=trainable, via=lora)
    tfz.save_peft(tmp_path, short(params), short_rest, prefix="transformer.", embeddings=table)
    gpt2.assert_agree(params, rest, in_peft(peft, gpt2.torch_model, tmp_path))


def test_peft_runs_our_tied_embedding_and_biases_with_no_factors(peft, gpt2, tmp_path):
    params, rest = trained(gpt2, (tfz.path("**.bias") - "**.attn.bias") | "**.wte", ())
    tfz.save_peft(tmp_path, params, rest)
    gpt2.assert_agree(params, rest, in_peft(peft, gpt2.torch_model, tmp_path))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "smollm2",
            {
                "task_type": "CAUSAL_LM",
                "target_modules": ["q_proj", "v_proj", "down_proj"],
                "use_rslora": True,
                "rank_pattern": {"v_proj": 2, r"layers\.1\..*": 3},
                "alpha_pattern": {"^model.layers.2.mlp.down_proj": 32},
                "modules_to_save": ["norm", "layers.3.input_layernorm"],
                "trainable_token_indices": ROWS,
            },
        ),
        (
            "smollm2",
            {"target_modules": ["embed_tokens", "o_proj"], "ensure_weight_tying": True},
        ),
        (
            "smollm2",
            {
                "target_modules": ["k_proj"],
                "layers_to_transform": [0, 7],
                "modules_to_save": ["embed_tokens"],
                "ensure_weight_tying": True,
            },
        ),
        (
            "gpt2",
            {
                "target_modules": "all-linear",
                "lora_dropout": 0.1,
                "bias": "lora_only",
                "modules_to_save": ["ln_f"],
                "trainable_token_indices": {"wte": ROWS},
            },
        ),
        ("gpt2", {"target_modules": r".*\.(attn\.c_proj|wpe)", "bias": "all", "save": True}),
    ],
)
def test_we_run_an_adapter_from_peft_and_peft_runs_it_saved_again(
    peft, torch, request, tmp_path, name, options
):
    pair = request.getfixturevalue(name)
    adapted = from_peft(peft, torch, pair.torch_model, tmp_path / "theirs", **options)
    params, rest = tfz.load_peft(tmp_path / "theirs", pair.model)
    pair.assert_agree(params, rest, adapted)
    sizes = {x.data_ptr(): x.numel() for x in adapted.parameters() if x.requires_grad}
    assert sum(x.size for x in jax.tree.leaves(params)) == sum(sizes.values())
    if "embed_tokens" in options["target_modules"]:
        with pytest.warns(UserWarning, match="only where it embeds the input"):
            tfz.save_peft(tmp_path / "ours", params, rest)
    else:
        tfz.save_peft(tmp_path / "ours", params, rest)
        pair.assert_agree(params, rest, in_peft(peft, pair.torch_model, tmp_path / "ours"))


def as_dict(module):
    return {name: jnp.asarray(x.numpy()) for name, x in module.state_dict().items()}


def assert_merge_agrees(params, rest, adapted):
    with warnings.catch_warnings(action="ignore"):
        merged = as_dict(adapted.merge_and_unload())
    ours = tfz.combine(params, rest)
    assert ours.keys() == merged.keys()
    for name in merged:
        np.testing.assert_allclose(ours[name], merged[name], atol=1e-5, err_msg=name)


def tiny_gpt2(**options):
    import transformers

    sizes = {"n_embd": 8, "n_head": 2, "n_layer": 2, "vocab_size": 20, "n_positions": 6}
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **ends, **options))


@pytest.mark.parametrize(
    "options",
    [
        # The head comes last, so the config says `fan_in_fan_out: false` of a square Conv1D.
        {"target_modules": ["attn.c_proj", "lm_head"]},
        {"target_modules": ["wte", "c_fc"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["c_attn"], "exclude_modules": ["h.0.attn.c_attn"]},
        {"target_modules": ["c_fc"], "trainable_token_indices": {"wte": [3], "lm_head": [5, 1]}},
        *(
            {"target_modules": ["lm_head"], "r": 2, "init_lora_weights": start}
            for start in (False, "gaussian", "orthogonal", "mica", "nora")
        ),
    ],
)
def test_each_weight_is_what_peft_merges(peft, torch, tmp_path, options):
    model = tiny_gpt2(tie_word_embeddings=False)
    adapted = from_peft(peft, torch, model, tmp_path / "theirs", **options)
    params, rest = tfz.load_peft(tmp_path / "theirs", as_dict(model))
    assert_merge_agrees(params, rest, adapted)
    tfz.save_peft(tmp_path / "ours", params, rest)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out is set")
        assert_merge_agrees(params, rest, in_peft(peft, model, tmp_path / "ours"))


def test_rows_reach_a_tied_head_that_has_a_leaf_of_its_own(peft, torch, tmp_path):
    model, options = tiny_gpt2(), {"target_modules": ["c_fc"], "trainable_token_indices": [4, 2]}
    adapted = from_peft(peft, torch, model, tmp_path / "theirs", **options)
    params, rest = tfz.load_peft(tmp_path / "theirs", as_dict(model))
    assert_merge_agrees(params, rest, adapted)
    tfz.save_peft(tmp_path / "ours", params, rest)
    assert_merge_agrees(params, rest, in_peft(peft, model, tmp_path / "ours"))


def test_convolutions_and_names_that_end_alike_go_both_ways(peft, torch, tmp_path):
    nn = torch.nn
    inner = nn.ModuleDict({"conv": nn.Conv1d(3, 4, 2), "norm": nn.BatchNorm1d(4)})
    model = nn.ModuleDict({"conv": nn.Conv2d(3, 5, (2, 3)), "block": inner})
    options = {"r": 2, "target_modules": "conv", "modules_to_save": ["norm"]}
    adapted = from_peft(peft, torch, model, tmp_path / "theirs", **options)
    params, rest = tfz.load_peft(tmp_path / "theirs", as_dict(model))
    assert_merge_agrees(params, rest, adapted)
    tfz.save_peft(tmp_path / "ours", params, rest)
    assert_merge_agrees(params, rest, in_peft(peft, model, tmp_path / "ours"))


@pytest.mark.parametrize(
    ("option", "value"),
    [("use_dora", True), ("lora_bias", True), ("init_lora_weights", "pissa")],
)
def test_variants_that_peft_writes_are_refused_by_name(peft, torch, tmp_path, option, value):
    model = tiny_gpt2()
    from_peft(peft, torch, model, tmp_path, r=2, target_modules=["c_fc"], **{option: value})
    with pytest.raises(ValueError, match=option):
        tfz.load_peft(tmp_path, as_dict(model))
