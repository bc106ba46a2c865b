"""The readers, on other projects' checkpoints."""

import copy
import os

import pytest
import torch
from drafts import Chains
from published import MODEL, PUBLISHED, TARGET, TEXT, medusa, publish

import tiny
from drafthead import DraftheadError
from drafthead.heads.checkpoint import load_head, save_head
from drafthead.inference import Engine
from drafthead.inference.loading import load_core
from drafthead.inference.spec_decode.cpp_heads import CppStep
from drafthead.inference.spec_decode.select import head_drafter, sample_draft
from drafthead.targets.backends.select import logit_error
from drafthead.targets.loading.pretrained import load_target

GEMMA_ASSISTANT = {
    "architectures": ["Gemma4AssistantForCausalLM"],
    "model_type": "gemma4_assistant",
    "text_config": {"model_type": "gemma4_text"},
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_head_drafts_what_its_own_forward_gives(name, tmp_path):
    expected = publish(tmp_path / "theirs", name)
    save_head(load_head(tmp_path / "theirs").bind(TARGET), tmp_path / "ours", {})
    for folder in tmp_path / "theirs", tmp_path / "ours":
        head = load_head(folder).bind(TARGET).freeze(torch.float32)
        assert head.max_depth in (None, len(expected))
        drafted, logits = Chains(head, TARGET, TEXT).at(len(TEXT) - 1, len(expected))
        if name == "DFlash 2":
            assert drafted == expected.argmax(-1).tolist()
            logits = logits.masked_fill(expected.isinf(), -torch.inf).log_softmax(-1)
        torch.testing.assert_close(logits, expected[:, head.vocab], atol=1e-3, rtol=1e-3)
    engine = Engine.from_pretrained(tmp_path / "theirs", MODEL, tree_nodes=8)
    assert tiny.ids(engine.generate([TEXT], 8)) == [tiny.reference(MODEL, TEXT, 8)]


@pytest.mark.parametrize("name", ["narrow EAGLE-3", "Medusa"])
def test_a_published_head_is_fine_tuned_and_converted(name, tmp_path, cli):
    publish(tmp_path / "theirs", name)
    model = tiny.save(MODEL, tmp_path / "model")
    keys = f"head.init={tmp_path / 'theirs'} train.max_steps=1 data.max_new_tokens=4 data.held_out=1 data.tokens=12"
    assert (
        cli("train", "--cpu", "--target", model, "--out", tmp_path / "tuned", *keys.split())[0] == 0
    )
    assert cli("export", tmp_path / "tuned", "--format", "vllm", "--out", tmp_path / "out")[0] == 0
    before, after = (
        load_head(tmp_path / folder).bind(TARGET).own_rows[0] for folder in ("theirs", "out")
    )
    assert 0 < (after - before.half()).abs().max() < 0.05


def test_the_target_is_the_one_named_or_is_asked_for(tmp_path, cli):
    for name in "speculators", "Medusa", "DFlash":
        publish(tmp_path / name, name)
    assert (
        load_head(tmp_path / "speculators").target_name
        == load_head(tmp_path / "Medusa").target_name
        == "some/model"
    )
    status, _, error = cli("generate", "w1", "--head", tmp_path / "DFlash")
    assert status == 1 and "--target" in error
    with pytest.raises(DraftheadError, match=r"num_layers 8, but .* has 4"):
        load_head(tmp_path / "DFlash").bind(load_target(tiny.make_model()))


@pytest.mark.parametrize("keys", [{"medusa_num_heads": 3, "medusa_num_layers": 1}, {}])
@pytest.mark.parametrize("shard_size", ["100KB", "1GB"])
def test_a_model_that_holds_medusa_heads_is_its_own_target(keys, shard_size, tmp_path):
    _, tensors, expected = medusa()
    model = tiny.make_model(num_hidden_layers=8, **keys)
    state = model.state_dict() | {f"medusa_head.{name}": x for name, x in tensors.items()}
    model.save_pretrained(tmp_path, state_dict=state, max_shard_size=shard_size)
    stored = load_head(tmp_path)
    assert stored.target_name == str(tmp_path)
    torch.testing.assert_close(
        Chains(stored.bind(TARGET), TARGET, TEXT).at(len(TEXT) - 1, 3)[1],
        expected,
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize(
    ("family", "ids", "taps"),
    [
        ("llama", [2, 4, 6], (3, 5, 7)),
        ("deepseek_v3", [1, 4, 6], (2, 5, 7)),
        ("deepseek_v3", [2, 4, 6], (2, 4, 6)),
    ],
)
def test_nested_layer_ids_are_read_as_sglang_reads_them_for_the_family(family, ids, taps, tmp_path):
    publish(tmp_path, "SpecForge", setting(eagle_config={"eagle_aux_hidden_state_layer_ids": ids}))
    target = load_target(tiny.make_model(family, num_hidden_layers=8))
    assert load_head(tmp_path).bind(target).config.taps == taps


@pytest.mark.parametrize(
    ("name", "family", "quantize"),
    [
        ("EAGLE", "llama", "int8"),
        ("EAGLE-3", "gemma3", "int8"),
        ("speculators", "qwen3_moe", None),
        ("EAGLE-3 with partial RoPE", "qwen3_5", "int8"),
        ("DFlash", "gemma4", "int8"),
        ("DFlash with scales", "gemma3", None),
        ("DFlash with a sliding layer", "qwen3_5_moe", None),
        ("DeepSpec's DSpark", "qwen3_moe", "int8"),
        ("DFlash 2", "qwen3_5", "int8"),
    ],
)
def test_a_published_head_drafts_in_the_kernel_for_a_mapped_target(
    name, family, quantize, tmp_path
):
    publish(tmp_path / "head", name, lambda _, tensors: tensors.pop("embed_tokens.weight", None))
    kinds = tiny.FAMILIES[family][2].get("layer_types")
    depth = {"num_hidden_layers": 8} | ({"layer_types": kinds * 2} if kinds else {})
    model = tiny.quantizable_model(family, **depth)
    folder = tiny.save(model, tmp_path / "model")
    core = load_core(tmp_path / "head", folder, device="cpu", quantize=quantize, tree_nodes=4)
    assert isinstance(core.drafter.step, CppStep)
    plain, drafting = Engine(core.without_drafter()), Engine(core)
    assert tiny.ids(drafting.generate([TEXT], 6)) == tiny.ids(plain.generate([TEXT], 6))
    # It drafts as it does on transformers' own embedding and lm_head.
    stock = load_target(model)
    head = load_head(tmp_path / "head").bind(stock).freeze(torch.float32)
    expected = sample_draft(head_drafter(head, stock), stock)
    assert logit_error(sample_draft(core.drafter, core.target), expected) < 0.1


class Reshaped(torch.nn.Embedding):
    def forward(self, ids):
        return self.change(super().forward(ids))


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: 5 * rows,
        lambda rows: torch.nn.functional.rms_norm(rows, [32], torch.linspace(1, 3, 32)),
    ],
    ids=["scaled", "normed"],
)
@pytest.mark.parametrize("name", ["DFlash", "DFlash with scales", "DeepSpec's DSpark", "EAGLE"])
def test_a_published_head_reads_the_stored_rows_of_an_embedding(name, change, tmp_path):
    expected = publish(
        tmp_path, name, lambda _, tensors: name == "EAGLE" and tensors.pop("embed_tokens.weight")
    )
    # The target's own states stay those of the reference.
    target = copy.copy(TARGET)
    target.embedding = Reshaped.from_pretrained(MODEL.model.embed_tokens.weight)
    target.embedding.change = change
    logits = Chains(load_head(tmp_path).bind(target), target, TEXT).at(
        len(TEXT) - 1, len(expected)
    )[1]
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)


def setting(**values):
    return lambda config, tensors: config.update(values)


def tensor(name, value=None):
    return lambda config, tensors: (
        tensors.pop(name) if value is None else tensors.update({name: value})
    )


def with_gemma_norms(config, tensors):
    config["use_gemma_norm"] = True
    tensors.update({name: x - 1 for name, x in tensors.items() if "norm" in name})


def with_dspark_config(config, tensors):
    keys = "mask_token_id", "markov_rank", "markov_head_type"
    config["dspark_config"] = {key: config.pop(key) for key in keys}
    config["mask_token_id"] = config["dspark_config"]["mask_token_id"] - 1


def with_prefixed_keys(config, tensors):
    config["dspark_noise_token_id"] = config.pop("mask_token_id")
    config["dspark_target_layer_ids"] = config.pop("target_layer_ids")


@pytest.mark.parametrize("change", [with_gemma_norms, with_dspark_config, with_prefixed_keys])
def test_sglang_s_other_spellings_give_the_same_head(change, tmp_path):
    expected = publish(tmp_path, "DeepSpec's DSpark", change)
    chains = Chains(load_head(tmp_path).bind(TARGET), TARGET, TEXT)
    logits = chains.at(len(TEXT) - 1, len(expected))[1]
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)


def test_a_block_head_rotates_all_channels_whatever_its_config_took_from_qwen3_5(tmp_path):
    rope = {"rope_theta": 50.0, "partial_rotary_factor": 0.25, "mrope_section": [1, 0, 0]}
    expected = publish(tmp_path, "DeepSpec's DSpark", setting(rope_parameters=rope))
    with pytest.warns(UserWarning, match="partial_rotary_factor is ignored"):
        chains = Chains(load_head(tmp_path).bind(TARGET), TARGET, TEXT)
    logits = chains.at(len(TEXT) - 1, len(expected))[1]
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)


class Hostile:
    def __reduce__(self):
        return os.getcwd, ()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("EAGLE-3", tensor("norm.weight"), "norm.weight is missing"),
        (
            "EAGLE-3",
            tensor("midlayer.hidden_norm.weight"),
            "midlayer.hidden_norm.weight is missing",
        ),
        ("EAGLE-3", tensor("d2t"), "d2t is missing"),
        ("EAGLE-3", tensor("lm_head.weight"), "lm_head.weight is missing"),
        ("EAGLE-3", tensor("d2t", -torch.arange(20)), "distinct ids"),
        ("EAGLE-3", tensor("input_norm.weight", torch.ones(96)), "input_norm.weight is unknown"),
        (
            "EAGLE-3",
            tensor("fc.weight", torch.ones(32, 64)),
            r"fc.weight has shape \[32, 64\], not \[32, 96\]",
        ),
        (
            "EAGLE-3",
            tensor("fc.weight", torch.ones(32, 96, dtype=torch.int8)),
            "fc.weight holds int8",
        ),
        ("EAGLE-3", tensor("extra", Hostile()), "could run code"),
        ("EAGLE-3", setting(hidden_size=64), "hidden_size 64, but"),
        ("EAGLE-3", setting(hidden_size="32"), "hidden_size must be a whole number"),
        ("EAGLE-3", setting(hidden_act="gelu"), "hidden_act"),
        ("EAGLE-3", setting(rope_scaling={"type": "spiral"}), "RoPE"),
        (
            "EAGLE-3",
            setting(eagle_aux_hidden_state_layer_ids=[1, 2, 9]),
            "output of layer 8.* --target",
        ),
        ("EAGLE-3", setting(partial_rotary_factor=0.3), "partial_rotary_factor of 0.3"),
        ("EAGLE-3", setting(kv_lora_rank=8), "latent attention"),
        ("EAGLE-3", setting(parallel_drafting=True), "P-EAGLE"),
        (
            "EAGLE-3",
            setting(architectures=["Eagle3NovelModel"], fc_norm=True),
            "missing. .* is Eagle3NovelModel",
        ),
        ("DeepSpec's EAGLE-3", setting(architectures=["Gemma4Eagle3Model"]), "Gemma4Eagle3Model"),
        (
            "Medusa",
            lambda config, _: config.clear() or config.update(GEMMA_ASSISTANT),
            "attends to the target's KV cache",
        ),
        ("DeepSpec's EAGLE-3", setting(num_hidden_layers=2), "several layers"),
        ("EAGLE", setting(architectures=["NovelDraftModel"]), "NovelDraftModel"),
        (
            "EAGLE",
            setting(num_hidden_layers=8, num_nextn_predict_layers=1),
            "qwen2 model with an MTP module",
        ),
        ("DFlash", setting(projector_type="domino"), "domino projector"),
        ("narrow EAGLE-3", tensor("embed_tokens.weight"), "embed_tokens.weight is missing"),
        ("speculators", setting(speculators_model_type="peagle"), "type peagle"),
        ("EAGLE", tensor("layers.0.mlp.up_proj.weight"), "up_proj.weight is missing"),
        ("Medusa", tensor("1.1.weight"), "1.1.weight is missing"),
        ("Medusa", tensor("2.0.linear.bias"), "2.0.linear.bias is missing"),
        ("DFlash", setting(layer_types=["sliding_attention"] * 2), "no sliding_window"),
        ("DFlash with a sliding layer", setting(sliding_window=3), "whole block of 4"),
        ("DFlash", setting(rope_scaling={"rope_dim": 4}), "rope_dim to 4"),
        ("DFlash", setting(rope_dim=4), "rope_dim to 4"),
        ("DeepSpec's DSpark", setting(dspark_config={"markov_head_type": "rnn"}), "rnn Markov"),
        ("DFlash", setting(attention_sink_bias=True), "attention sinks"),
        ("DeepSpec's DSpark", setting(markov_head_type="gated"), "gated Markov head"),
        ("DeepSpec's DSpark", setting(architectures=["Gemma4DSparkModel"]), "Gemma4DSparkModel"),
        (
            "DeepSpec's DSpark",
            tensor("markov_head.markov_w2.weight"),
            "markov_w2.weight is missing",
        ),
        ("DFlash 2", setting(no_rope_layers=[1, 0]), "no RoPE"),
        ("DFlash", setting(dflash_config={"target_layer_ids": [0, 5]}), "mask_token_id is missing"),
        ("DFlash", tensor("markov_w1.weight", torch.ones(1)), "markov_w1.weight is unknown"),
    ],
)
def test_what_is_wrong_is_named(name, change, message, tmp_path):
    publish(tmp_path, name, change)
    with pytest.raises(DraftheadError, match=f"cannot load the head .*{message}"):
        load_head(tmp_path).bind(TARGET)


def test_a_model_or_a_cut_gguf_is_no_head(tmp_path):
    with pytest.raises(DraftheadError, match="pass it as the target"):
        load_head(tiny.save(MODEL, tmp_path / "model"))
    (tmp_path / "head.gguf").write_bytes(b"GGUF\x03\0\0\0\x01")
    with pytest.raises(DraftheadError, match=r"head\.gguf is damaged"):
        load_head(tmp_path / "head.gguf")
