import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

import tiny
from drafthead import DraftheadError
from drafthead.heads.config import LayerShape
from drafthead.heads.layers import Rotary
from drafthead.inference import Engine
from drafthead.inference.loading import load_core
from drafthead.targets.kernels.cpu import linear
from drafthead.targets.loading.pretrained import load_target


@pytest.mark.parametrize("family", ["llama", "gpt2", "dynamic_rope"])
def test_a_loaded_model_is_left_as_it_was(family):
    model = tiny.make_model(family)
    before = copy.deepcopy(model)
    Engine.from_pretrained(None, model, draft_model=model).generate([[1, 2, 3]], 30)
    assert model.config._attn_implementation == before.config._attn_implementation
    assert not any(
        "forward" in vars(module) or module._forward_pre_hooks for module in model.modules()
    )
    assert torch.equal(model(torch.arange(20)[None]).logits, before(torch.arange(20)[None]).logits)


def test_peft_adapter_as_object_and_as_folder(tmp_path):
    base = tiny.make_model()
    plain = tiny.reference(base, [1, 2, 3], 20)
    base = type(base).from_pretrained(tiny.save(base, tmp_path / "base"))
    adapted = get_peft_model(
        base, LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    ).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    expected = tiny.reference(adapted.get_base_model(), [1, 2, 3], 20)
    assert expected != plain
    for source in adapted, tmp_path / "adapter":
        engine = tiny.engine_with(
            source, tiny.Scripted([[1, 2, 3, *expected]], 48, (0, 1)), device="cpu"
        )
        assert tiny.ids(engine.generate([[1, 2, 3]], 20)) == [expected]


@pytest.mark.parametrize(("target_size", "draft_size"), [(64, 48), (48, 64)])
def test_padded_vocabularies(target_size, draft_size):
    target, tokenizer = tiny.make_model(vocab_size=target_size), tiny.word_tokenizer(40)
    small = tiny.make_model(vocab_size=draft_size)
    expected = tiny.reference(target, [1, 2], 40)
    assert max(expected) >= 40
    for rule in "match", "ratio":
        engine = Engine.from_pretrained(
            None, target, draft_model=small, tokenizer=tokenizer, acceptance=rule
        )
        assert tiny.ids(engine.generate(["w1 w2"], 40)) == [expected]
        assert len(engine.generate(["w1 w2"], 40, temperature=1)[0].token_ids) == 40


def test_a_long_prompt_is_read_in_chunks():
    model = tiny.make_model("mistral", max_position_embeddings=131072, sliding_window=600)
    core = load_core(None, model)
    engine = Engine(core)
    prompt = [token % 47 for token in range(1100)]
    assert tiny.ids(engine.generate([prompt], 8)) == [tiny.reference(model, prompt, 8)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packing_keeps_float32_accuracy(dtype):
    weight, bias, x = torch.randn(40, 24).to(dtype).float(), torch.randn(40), torch.randn(2, 3, 24)
    assert linear.survives_float16(weight) == (dtype is torch.bfloat16)
    torch.testing.assert_close(
        linear.pack(weight, bias)(x), (x.double() @ weight.double().T + bias).float()
    )
    assert not linear.survives_float16(weight * 2**17)


def test_it_runs_where_packing_is_not_built(monkeypatch):
    monkeypatch.setattr(linear, "_works", lambda packer: False)
    model = tiny.make_model()
    engine = Engine.from_pretrained(None, model)
    assert "packed" not in engine.summary
    assert tiny.ids(engine.generate([[4]], 10)) == [tiny.reference(model, [4], 10)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "flot32"}, "Did you mean float32"),
        ({"dtype": "float16"}, "Cast it first"),
        ({"device": "cuda:99"}, "cannot use the device"),
        ({"tree_nodes": 0}, "tree_nodes must be"),
        ({"acceptance": "ration"}, "Did you mean ratio"),
        ({"fixed_tree": True}, "needs a head"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(DraftheadError, match=message):
        Engine.from_pretrained(None, tiny.make_model(), **options)


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}},
    ],
    ids=["version 4", "version 5"],
)
def test_both_spellings_of_rope_give_the_same_frequencies(keys, tmp_path):
    tiny.save(tiny.make_model(), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(config | keys))
    target, unscaled = load_target(tmp_path, device="cpu"), 500.0 ** -(torch.arange(4) / 4)
    torch.testing.assert_close(target.decoder.rotary_emb.inv_freq, unscaled / 2)
    torch.testing.assert_close(Rotary(LayerShape.like(target)).frequencies[4:], unscaled)
    assert "stock" not in Engine.from_pretrained(None, target.model).summary


def test_remote_code_needs_the_flag(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}'
    )
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(DraftheadError, match="custom code"):
        Engine.from_pretrained(None, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_damaged_tokenizer_is_reported(tmp_path):
    tiny.save(tiny.make_model(), tmp_path, tiny.word_tokenizer(48))
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.warns(UserWarning, match="cannot load the tokenizer"):
        assert load_target(tmp_path).tokenizer is None


def test_a_draft_model_with_another_tokenizer_is_refused(chat_model, toy_model):
    with pytest.raises(DraftheadError, match="tokenizers differ"):
        Engine.from_pretrained(None, chat_model, draft_model=toy_model)
