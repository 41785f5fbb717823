"""Adapters that go to and from the real PEFT give the same outputs on both sides.

These need PyTorch, in an environment of their own: `pip install -e ".[test,peft]"`.
"""

import copy
import importlib
import json
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from adapters import from_manual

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


def test_the_manuals_dora_has_pefts_start_value_and_gradient(peft, torch, smollm2, tmp_path):
    options = {"target_modules": ["q_proj", "v_proj"], "r": 4, "lora_alpha": 4, "use_dora": True}
    attention = tfz.path("**.{q,v}_proj.weight")
    dora = from_manual("dora")(attention, 4, key=KEY)
    start, rest = tfz.split(smollm2.model, trainable=attention, via=dora)

    def as_params(adapted, read):
        tensors = dict(adapted.base_model.model.named_parameters())

        def arrays(name):
            parts = {"a": "A", "b": "B", "magnitude": "magnitude_vector"}
            module = name.removesuffix(".weight")
            found = {k: tensors[f"{module}.lora_{v}.default.weight"] for k, v in parts.items()}
            return {k: jnp.asarray(read(tensor).numpy()) for k, tensor in found.items()}

        return {name: own and arrays(name) for name, own in start.items()}

    fresh = peft.get_peft_model(copy.deepcopy(smollm2.torch_model), peft.LoraConfig(**options))
    for name, theirs in as_params(fresh, torch.detach).items():
        for part in ["b", "magnitude"] if theirs else []:
            np.testing.assert_allclose(start[name][part], theirs[part], rtol=1e-5)

    adapted = from_peft(peft, torch, smollm2.torch_model, tmp_path, **options).eval()
    params = as_params(adapted, torch.detach)
    smollm2.assert_agree(params, rest, adapted)
    their_loss = adapted(input_ids=torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss
    their_loss.backward()
    loss, grads = jax.jit(jax.value_and_grad(tfz.combined(smollm2.loss)))(params, rest)
    np.testing.assert_allclose(loss, their_loss.item(), atol=2e-4)
    expected = jax.tree.leaves(as_params(adapted, lambda tensor: tensor.grad))
    for ours, theirs in zip(jax.tree.leaves(grads), expected, strict=True):
        assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)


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


# Tiny random models, by their logits

SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
TEXT = {**SIZES, "num_hidden_layers": 2, "vocab_size": 20, "pad_token_id": 0}
LLAMA = {**TEXT, "num_key_value_heads": 2, "head_dim": 4}
IMAGES = {**SIZES, "num_hidden_layers": 1, "image_size": 4, "patch_size": 2}
QWEN = {**LLAMA, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
T5 = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2}
STACKS = {"layers": 1, "attention_heads": 2, "ffn_dim": 12}
BART = {f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in STACKS.items()}
MODELS = {
    "llama": ("LlamaForCausalLM", LLAMA),
    "tied llama": ("LlamaForCausalLM", {**LLAMA, "tie_word_embeddings": True}),
    "starcoder": ("Starcoder2ForCausalLM", {**LLAMA, "bos_token_id": 0, "eos_token_id": 0}),
    "bigcode": ("GPTBigCodeForCausalLM", {**TEXT, "bos_token_id": 0, "eos_token_id": 0}),
    "neox": ("GPTNeoXForCausalLM", TEXT),
    "classifier": ("BertForSequenceClassification", TEXT),
    "bert": ("BertForMaskedLM", TEXT),
    "roberta": ("RobertaForMaskedLM", TEXT),
    "electra": ("ElectraForMaskedLM", {**TEXT, "embedding_size": 4}),
    "distilbert": ("DistilBertForMaskedLM", {**TEXT, "hidden_dim": 12}),
    "t5": ("T5ForConditionalGeneration", T5),
    "flan": ("T5ForConditionalGeneration", T5),
    "bart": (
        "BartForConditionalGeneration",
        {**BART, "vocab_size": 20, "d_model": 8, "scale_embedding": True},
    ),
    "marian": (
        "MarianMTModel",
        {**BART, "vocab_size": 20, "d_model": 8, "pad_token_id": 0, "decoder_start_token_id": 0},
    ),
    "mixtral": ("MixtralForCausalLM", {**LLAMA, "num_local_experts": 3}),
    "qwen2": ("Qwen2MoeForCausalLM", {**QWEN, "shared_expert_intermediate_size": 6}),
    "qwen3": ("Qwen3MoeForCausalLM", QWEN),
    "vit": ("ViTForImageClassification", IMAGES),
    "gemma": (
        "Gemma3ForConditionalGeneration",
        {"text_config": LLAMA, "vision_config": IMAGES, "mm_tokens_per_image": 4},
    ),
}


class Tiny:
    """A random model, and its checkpoint. Transformers itself runs the leaves that we make."""

    def __init__(self, peft, torch, folder, name):
        import transformers

        self.peft, self.torch, self.folder = peft, torch, folder
        kind, options = MODELS[name]
        self.kind = getattr(transformers, kind)
        torch.manual_seed(0)
        model = self.kind(self.kind.config_class(**copy.deepcopy(options)))
        for parameter in model.parameters():
            parameter.data += 0.3 * torch.randn_like(parameter)
        model.save_pretrained(folder / "base")
        self.config, self.leaves = model.config, tfz.load(folder / "base")
        if name == "flan":  # a T5 whose output layer is not tied
            self.leaves["lm_head.weight"] = self.leaves["shared.weight"][::-1]
        self.model = self.built(self.leaves)

    def built(self, leaves):
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        self.config.save_pretrained(folder)
        arrays = {name: np.array(leaf, order="C") for name, leaf in leaves.items()}
        safetensors.numpy.save_file(arrays, folder / "model.safetensors", {"format": "pt"})
        return self.kind.from_pretrained(folder)

    def logits(self, model):
        tokens = self.torch.tensor([[3, 7, 19, 1, 12, 7, 5]])
        inputs = {"input_ids": tokens}
        if self.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = tokens
        if self.config.model_type == "vit":
            inputs = {"pixel_values": self.torch.arange(48.0).reshape(1, 3, 4, 4).sin()}
        with self.torch.no_grad():
            return model.eval()(**inputs).logits.numpy()

    def assert_agree(self, params, rest, folder):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Model has `tie_word|fan_in_fan_out is set")
            theirs = self.logits(in_peft(self.peft, self.model, folder))
        assert abs(theirs - self.logits(self.model)).max() > 1e-3
        ours = self.logits(self.built(tfz.combine(params, rest)))
        np.testing.assert_allclose(ours, theirs, atol=1e-4)

    def save(self, trainable, via=(), **options):
        """Save a split that has moved, and hold PEFT and `load_peft` to it."""
        params, rest = tfz.split(self.leaves, trainable=trainable, via=via)
        random = np.random.default_rng(0)
        params = jax.tree.map(lambda x: x + 0.3 * random.standard_normal(x.shape, "f"), params)
        tfz.save_peft(folder := self.folder / "ours", params, rest, **options)
        self.assert_agree(params, rest, folder)
        self.assert_agree(*tfz.load_peft(folder, self.leaves, **options), folder)

    def theirs(self, edits=(), **options):
        """The folder of an adapter from PEFT, whose config has then had some edits."""
        from_peft(self.peft, self.torch, self.model, folder := self.folder / "theirs", **options)
        file = folder / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text("utf-8")) | dict(edits)), "utf-8")
        return folder

    def load(self, folder, **options):
        params, rest = tfz.load_peft(folder, self.leaves, **options)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Found unexpected adapter keys")
            self.assert_agree(params, rest, folder)


@pytest.fixture
def tiny(peft, torch, tmp_path):
    return lambda name: Tiny(peft, torch, tmp_path, name)


def lora(spec, rank=2, in_axis=-1, **options):
    return tfz.low_rank(spec, rank, in_axis=in_axis, key=KEY, **options)


@pytest.mark.parametrize("name", ["llama", "tied llama"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [19, 21]},
        {"target_modules": ["q_proj", "lm_head"]},
    ],
)
def test_an_adapter_for_added_tokens_loads(tiny, name, options):
    model = tiny(name)
    model.model.resize_token_embeddings(22, mean_resizing=False)
    folder = model.theirs(save=True, task_type="CAUSAL_LM", **options)
    model.config.vocab_size, table = 22, model.leaves["model.embed_tokens.weight"]
    for key in "lm_head.weight", "model.embed_tokens.weight":
        model.leaves[key] = jnp.pad(model.leaves.get(key, table), [(0, 2), (0, 0)])
    if name == "tied llama":
        model.model.model.embed_tokens.weight.data[20:] = 0
    model.load(folder)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("classifier", {"target_modules": ["query"], "task_type": "SEQ_CLS", "bias": "all"}),
        ("bert", {"target_modules": ["query"], "bias": "all"}),
        ("roberta", {"target_modules": ["query"], "bias": "all", "save": True}),
        ("bert", {"target_modules": ["query"], "trainable_token_indices": [7], "bias": "all"}),
        ("t5", {"target_modules": ["q"], "trainable_token_indices": [7, 3]}),
        ("bart", {"target_modules": ["fc1"], "trainable_token_indices": [7, 3], "save": True}),
        ("marian", {"target_modules": ["fc1"], "trainable_token_indices": [7, 3]}),
        ("llama", {"target_modules": ["q_proj"], "init_lora_weights": "Gaussian"}),
    ],
)
def test_an_adapter_from_peft_has_its_logits(tiny, name, options):
    model = tiny(name)
    model.load(model.theirs(**options))


@pytest.mark.parametrize(
    ("name", "trainable", "via"),
    [
        *((name, "**.shared", ()) for name in ("t5", "bart", "flan")),
        *((name, tfz.path("**.shared") & tfz.index[[7, 3]], ()) for name in ("t5", "bart")),
        ("flan", "shared", lora("shared", in_axis=0)),
        ("bert", "cls.predictions.bias", ()),
        ("bert", "cls", ()),
        ("bert", ["cls.predictions.bias", "**.word_embeddings"], ()),
        ("roberta", ["lm_head.bias", "lm_head.dense.weight"], lora("lm_head.dense")),
        ("electra", ["generator_lm_head", "**.word_embeddings"], ()),
        ("distilbert", "vocab_projector", ()),
        ("distilbert", ["vocab_projector", "**.word_embeddings"], ()),
    ],
)
def test_a_tied_leaf_changes_at_each_of_its_places(tiny, name, trainable, via):
    tiny(name).save(trainable, via)


def test_marians_table_goes_whole_beside_a_head(tiny):
    model = tiny("marian")
    with pytest.raises(ValueError, match="Marian"):
        model.save("**.shared")
    model.leaves["lm_head.weight"] = model.leaves["model.shared.weight"]
    model.save(["**.shared", "lm_head"], tfz.tied("**.shared", "lm_head"))


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_rows_reach_every_copy_of_a_shared_table(tiny, name):
    model = tiny(name)
    model.leaves = as_dict(model.model)
    folder = model.theirs(target_modules=["q", "fc1"], trainable_token_indices=[7, 3])
    params, rest = tfz.load_peft(folder, model.leaves)
    model.assert_agree(params, rest, folder)
    tfz.save_peft(folder, params, rest)
    model.assert_agree(params, rest, folder)


@pytest.mark.parametrize("name", ["t5", "bart", "flan"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["shared"]},
        {"target_modules": ["q", "fc1"], "modules_to_save": ["shared"]},
    ],
)
def test_a_change_to_a_shared_table_that_peft_never_reads_is_refused(tiny, name, options):
    model = tiny(name)
    with pytest.raises(ValueError, match=r'shared.weight", which has no effect in PEFT'):
        tfz.load_peft(model.theirs(**options), model.leaves)


@pytest.mark.parametrize(
    ("name", "spec", "others"),
    [
        ("mixtral", "**.experts", False),
        ("mixtral", "**.block_sparse_moe", "**.self_attn"),
        ("mixtral", "model.layers.1.**.{w2,gate}", False),
        ("qwen3", "**.experts", "**.self_attn"),
        ("qwen3", "model.layers.0.mlp.experts", False),
        ("qwen2", "**.experts", False),
        ("qwen2", "**.mlp", False),
        ("qwen2", "**.shared_expert", False),
    ],
)
def test_peft_runs_our_factors_for_experts(tiny, name, spec, others):
    attention = tfz.path(others) & "**.*_proj.weight" if others else False
    via = [lora(spec, alpha=3), *([lora(attention, 3, alpha=1)] if others else [])]
    tiny(name).save(tfz.path(spec) | attention, via)


@pytest.mark.parametrize(
    "edits",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": r".*\.1\..*[qv]_proj"},
        {"exclude_modules": ["0.self_attn.v_proj"]},
        {"exclude_modules": ".*q_proj"},
        {"layers_to_transform": 0},
        {"layers_to_transform": [1], "layers_pattern": ["h", "layers"]},
        {
            "layers_to_transform": [1],
            "target_modules": ["q_proj", "model.layers.0.self_attn.v_proj"],
        },
    ],
)
def test_factors_that_the_config_leaves_out_are_left_out(tiny, edits):
    model = tiny("starcoder")
    folder = model.theirs(edits, target_modules=["q_proj", "v_proj"], bias="lora_only")
    with pytest.warns(UserWarning, match="does not target"):
        model.load(folder)


@pytest.mark.parametrize(("name", "target"), [("llama", "q_proj"), ("bigcode", "attn.c_proj")])
def test_a_square_linear_layer_is_never_transposed(tiny, name, target):
    model = tiny(name)
    model.load(model.theirs({"fan_in_fan_out": True}, target_modules=[target]))
    model.save(f"**.{target}.weight", lora(f"**.{target}", in_axis=-2))


def replacing(*pairs):
    def rename(name):
        for old, new in pairs:
            name = name.replace(old, new)
        return name

    return rename


@pytest.mark.parametrize(
    ("name", "ours", "theirs", "rename"),
    [
        ("neox", "embed_out", "lm_head", replacing(("embed_out", "lm_head"))),
        (
            "vit",
            "**.query.weight",
            "q_proj",
            replacing(("encoder.layer", "layers"), ("attention.query", "q_proj")),
        ),
        (
            "gemma",
            "language_model.**.up_proj",
            "up_proj",
            replacing(("language_model.model", "model.language_model")),
        ),
    ],
)
def test_rename_serves_the_models_that_transformers_renames(tiny, name, ours, theirs, rename):
    model = tiny(name)
    model.save(ours, lora(ours), rename=rename)
    model.save(ours, rename=rename)
    model.load(model.theirs(target_modules=[theirs]), rename=rename)


def test_peft_finds_the_rank_and_alpha_of_each_module(tiny):
    odd = "model.layers.1.mlp.up_proj"
    via = [lora("**.self_attn"), lora(odd, 3, alpha=7)]
    tiny("llama").save(["**.self_attn", odd], via)


def test_a_checkpoint_without_its_tied_head_warns(tiny, tmp_path):
    model = tiny("tied llama")
    with pytest.warns(UserWarning, match='lacks "lm_head.weight"'):
        tfz.load(tmp_path / "base", as_dict(model.model))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_nf4_has_the_values_of_bitsandbytes_bit_for_bit(torch, dtype):
    with warnings.catch_warnings(action="ignore"):
        functional = pytest.importorskip("bitsandbytes.functional")
    w = np.random.default_rng(0).standard_t(3, (1024, 1024)).astype(jnp.dtype(dtype))
    w[0, :64], w[1, :128] = 0, np.linspace(-1, 1, 128)
    with warnings.catch_warnings(action="ignore"):
        theirs = torch.tensor(w.astype(np.float32)).to(getattr(torch, dtype))
        codes, state = functional.quantize_4bit(theirs, blocksize=64, quant_type="nf4")
        expected = functional.dequantize_4bit(codes, state).float().numpy()
    params, rest = tfz.split({"b": 1.0, "w": w}, trainable="b", via=tfz.quantized("w"))
    np.testing.assert_array_equal(tfz.combine(params, rest)["w"].astype(np.float32), expected)
