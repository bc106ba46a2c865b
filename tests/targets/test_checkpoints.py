"""Other people's checkpoints load exactly, or are refused with the cause."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from huggingface_hub import constants
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import hub
import tiny
from drafthead import DraftheadError
from drafthead.inference import Engine
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.chat.template import Template
from drafthead.targets.loading.pretrained import load_meta_target, load_target

CPU = torch.device("cpu")
PROMPT = [5, 9, 33, 7]
UP = "model.layers.0.mlp.up_proj"


def saved(folder, config=None, tensors=None, tokenizer=None):
    tiny.save(tiny.make_model(), folder, tokenizer)
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | (config or {})))
    weights = {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(weights | (tensors or {}), folder / "model.safetensors")
    return folder


def lora(model, **settings):
    torch.manual_seed(3)
    settings = {
        "target_modules": ["v_proj"],
        "init_lora_weights": False,
        "task_type": "CAUSAL_LM",
    } | settings
    return get_peft_model(model, LoraConfig(**settings)).eval()


def stock(model):
    output = model.generate(input_ids=torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False)
    return output[0, len(PROMPT) :].tolist()


def ours(source):
    return Engine.from_pretrained(None, source, device="cpu").generate([PROMPT], 12)[0].token_ids


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"quantization_config": {"quant_method": "unheard-of"}}, {}, "quantized with unheard-of"),
        ({}, {f"{UP}.weight_scale": torch.ones(1)}, "up_proj.weight_scale would be ignored"),
        ({}, {f"{UP}.weight_scale_inv": torch.ones(1)}, "weight_scale_inv would be ignored"),
        ({}, {f"{UP}.bias": torch.ones(48)}, "leave out 1 of its tensors, such as .*up_proj.bias"),
        ({}, {"lm_head.bias": torch.ones(48)}, "such as lm_head.bias"),
        ({}, {"model.layers.0.self_attn.q_norm.weight": torch.ones(8)}, "such as .*q_norm"),
        ({"num_hidden_layers": 3}, {}, "leave out 9 of its tensors, such as model.layers.3"),
        ({"num_hidden_layers": 2, "num_nextn_predict_layers": 1}, {}, "such as model.layers.3"),
        ({}, {f"{UP}.scales": torch.ones(1)}, "scales would be ignored"),
        (
            {},
            {f"{UP}.weight": torch.ones(3, 2)},
            r"up_proj.weight has shape \[3, 2\], not \[48, 32\]",
        ),
    ],
)
def test_weights_that_would_be_misread_are_refused(config, tensors, cause, tmp_path):
    with pytest.raises(DraftheadError, match=cause):
        load_target(saved(tmp_path, config, tensors))


def test_a_missing_quantization_library_is_named(tmp_path, monkeypatch):
    def lacking(*_, **__):
        raise ImportError("Loading this model\nrequires some-library")

    monkeypatch.setattr(
        "transformers.quantizers.quantizer_awq.AwqQuantizer.validate_environment", lacking
    )
    with pytest.raises(DraftheadError, match=r"quantized with awq, .* requires some-library"):
        load_target(saved(tmp_path, {"quantization_config": {"quant_method": "awq"}}))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("config", "names"),
    [
        ({}, ["mtp.fc.weight", "model.mtp_layers.0.input_proj.weight", "medusa_head.0.1.weight"]),
        ({}, ["model.layers.4.eh_proj.weight", "model.layers.4.mlp.up_proj.weight"]),
        ({"num_nextn_predict_layers": 1}, ["model.layers.4.mlp.up_proj.weight"]),
        ({}, ["model.vision_tower.patch.weight", "visual.merger.bias", "v_head.summary.weight"]),
        ({}, [f"{UP}.input_scale", "model.layers.0.self_attn.rotary_emb.cos_cached"]),
    ],
)
def test_weights_beside_the_text_model_are_left_out(config, names, tmp_path):
    saved(tmp_path, config, {name: torch.ones(1) for name in names})
    assert ours(tmp_path) == stock(tiny.make_model())


def test_what_a_silenced_transformers_says_while_loading_is_shown(tmp_path, caplog):
    rope = {"rope_type": "default", "rope_theta": 100.0, "misspelt": 2}
    saved(tmp_path, {"rope_parameters": rope})
    with caplog.at_level(logging.ERROR, "transformers"):
        with pytest.warns(match="transformers: .*misspelt"):
            load_target(tmp_path)
        assert transformers.logging.get_verbosity() == logging.ERROR


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_template_that_is_kept_with_the_processor_is_used(name, tmp_path):
    saved(tmp_path, tokenizer=tiny.word_tokenizer(48))
    (tmp_path / name).write_text(json.dumps({"chat_template": "w1 {{ messages[0].content }} w2"}))
    assert Template(load_target(tmp_path)).encode("w7") == [1, 7, 2]


def test_a_revision_and_a_subfolder_are_loaded_and_recorded(tmp_path, monkeypatch):
    tiny.save(tiny.make_model(seed=1), tmp_path / "new")
    tiny.save(tiny.make_model(seed=2), tmp_path / "old" / "small")
    tiny.word_tokenizer(48).save_pretrained(tmp_path / "old")
    old = hub.commit_of(tmp_path / "old")
    with hub.serving(
        {"owner/name": {"main": tmp_path / "new", "v1": tmp_path / "old"}}, tmp_path / "cache"
    ):
        for offline in False, True:
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
            target = load_target("owner/name/small@v1")
            assert (target.name, target.revision) == (f"owner/name/small@{old}", old)
            assert stock(target.model) == stock(tiny.make_model(seed=2))
            assert Template(target).encode("w3") == [3]
            assert load_meta_target(target.name, torch.float32, CPU).name == target.name
            target = load_target("owner/name")
            assert (target.name, target.revision) == ("owner/name", hub.commit_of(tmp_path / "new"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for name, remedy in {
            "owner/gated": "gated.*hf auth login",
            "owner/name@v2": "no such revision",
        }.items():
            with pytest.raises(DraftheadError, match=remedy):
                load_target(name)


@pytest.fixture
def base(tmp_path):
    return AutoModelForCausalLM.from_pretrained(saved(tmp_path / "base"))


@pytest.mark.parametrize("kind", ["activated LoRA", "virtual tokens"])
def test_an_adapter_that_acts_outside_the_base_model_is_refused(kind, base, tmp_path):
    if kind == "activated LoRA":
        adapted = lora(base, alora_invocation_tokens=[9, 33])
    else:
        adapted = get_peft_model(
            base, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        )
    adapted.save_pretrained(tmp_path / "adapter")
    for source in adapted, tmp_path / "adapter":
        with pytest.raises(DraftheadError, match=kind):
            load_target(source)


def test_an_adapter_of_any_kind_is_compared_with_its_base_model(base):
    adapted = lora(base)
    adapted.register_forward_hook(
        lambda module, inputs, output: setattr(output, "logits", -output.logits)
    )
    with pytest.raises(DraftheadError, match="runs outside the base model"):
        load_target(adapted)


def test_an_adapter_brings_its_added_tokens(base, tmp_path):
    base.resize_token_embeddings(52, mean_resizing=False)
    adapted = lora(base)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    assert load_meta_target(str(tmp_path / "adapter"), torch.float32, CPU).vocab_size == 52
    tokens = torch.tensor([[50, 1, 51]])
    merged = load_target(tmp_path / "adapter", device="cpu").model
    torch.testing.assert_close(merged(tokens).logits, adapted(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("table", ["lm_head", "embed_tokens"])
def test_an_adapter_on_one_of_two_tied_tables_changes_only_that_one(table, tmp_path):
    folder = tiny.save(tiny.make_model(tie_word_embeddings=True), tmp_path / "base")
    adapted = lora(AutoModelForCausalLM.from_pretrained(folder), target_modules=[table])
    adapted.save_pretrained(tmp_path / "adapter")
    assert ours(tmp_path / "adapter") == stock(adapted)


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(
        lora(tiny.make_model(seed=1)).state_dict()
    ),
    "one value": lambda model: model.lm_head.weight[3, 3].add_(1),
    "through .data": lambda model: model.lm_head.weight.data.mul_(2),
    "a cast": lambda model: model.bfloat16(),
    "a new layer": lambda model: model.get_base_model().set_output_embeddings(
        torch.nn.Linear(32, 48)
    ),
    "merging": lambda model: model.merge_adapter(),
    "disabling": lambda model: model.disable_adapter_layers(),
    "another adapter": lambda model: model.add_adapter(
        "other", LoraConfig(target_modules=["k_proj"])
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_loaded_model_is_noticed(change):
    model = lora(tiny.make_model())
    target = load_target(model)
    choose_backend(target)
    stock(model)
    target.check_unchanged()
    CHANGES[change](model)
    with pytest.raises(DraftheadError, match="have changed"):
        target.check_unchanged()


def test_an_engine_refuses_a_model_that_has_changed():
    model = tiny.make_model()
    engine = Engine.from_pretrained(None, model)
    model.load_state_dict(tiny.make_model(seed=1).state_dict())
    with pytest.raises(DraftheadError, match="Make a new engine"):
        engine.generate([PROMPT], 4)


def test_two_threads_read_their_own_states_from_one_model():
    model = tiny.make_model("gpt2")
    texts = tiny.random_prompts(2, longest=30, seed=5)
    expected = [
        model(torch.tensor([text]), output_hidden_states=True).hidden_states[1][0] for text in texts
    ]

    def read(index):
        backend = choose_backend(load_target(model))
        for _ in range(40):
            torch.testing.assert_close(
                backend.hidden_states([texts[index]], (1,))[0], expected[index], atol=1e-4, rtol=0
            )

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(read, range(2)))
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"sliding_window": 6}),
        ("granite", {"attention_chunk_size": 6}),
        ("mistral", {"layer_types": ["full_attention"] * 4}),
    ],
)
def test_a_window_that_the_model_does_not_apply_as_its_config_says_is_refused(family, changes):
    with pytest.raises(DraftheadError, match="does not apply as the config says"):
        load_target(tiny.make_model(family, **changes))


def test_a_large_leftover_window_ends_the_context():
    with pytest.warns(match="limited to 300 tokens"):
        assert (
            load_target(tiny.make_model(sliding_window=300, max_position_embeddings=999)).context
            == 300
        )


def other_family(model_type, **settings):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **tiny.COMMON | settings)
    ).eval()


@torch.no_grad()
def test_of_several_residual_streams_the_active_one_is_read():
    sizes = {"vocab_size_per_layer_input": 48, "hidden_size_per_layer_input": 4, "laurel_rank": 4}
    sizes |= {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.0] * 4}
    model = other_family("gemma3n_text", **tiny.WINDOW, **sizes)
    streams = model(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states[1]
    (states,) = choose_backend(load_target(model)).hidden_states([PROMPT], (1,))
    torch.testing.assert_close(
        states, streams[model.config.altup_active_idx, 0], atol=1e-4, rtol=1e-4
    )


def test_a_hidden_state_of_an_unknown_shape_is_refused():
    model = tiny.make_model("neox")
    layers = model.gpt_neox.layers
    layers[0].register_forward_hook(
        lambda module, inputs, output: output[:, :, None].expand(-1, -1, 2, -1)
    )
    forward = layers[1].forward
    layers[1].forward = lambda streams, **inputs: forward(streams[:, :, 0], **inputs)
    with pytest.raises(DraftheadError, match=r"hidden state 1 .* has shape \[1, 4, 2, 32\]"):
        choose_backend(load_target(model)).hidden_states([PROMPT], (1,))


def test_layers_with_two_attention_blocks_are_counted_as_modules():
    sizes = {
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "head_dim": 4,
    }
    sizes |= {
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
        "n_routed_experts": 4,
        "moe_topk": 2,
        "zero_expert_num": 2,
    }
    model = other_family(
        "longcat_flash", num_layers=2, expert_ffn_hidden_size=16, ffn_hidden_size=48, **sizes
    )
    target = load_target(model)
    assert (target.num_layers, choose_backend(target).supports_trees) == (2, True)
    assert ours(model) == stock(model)
