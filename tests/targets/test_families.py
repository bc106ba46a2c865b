"""Every family decodes exactly, past its windows and thresholds, with drafts accepted; and can be
trained for.
"""

import json

import pytest
import torch
import transformers

import tiny
from drafthead import DraftheadError
from drafthead.inference import Engine
from drafthead.inference.spec_decode.tree import Tree
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.loading.pretrained import load_target

families = pytest.mark.parametrize("family", tiny.FAMILIES)
PROMPTS = [*tiny.random_prompts(3), list(range(20))]


def greedy(family, prompt, count):
    # A fresh one, since dynamic RoPE remembers its longest sequence.
    model = tiny.make_model(family)
    # Before 5.27, Phi-3's generate drops its cache at the threshold without reading the text again.
    return tiny.reference(model, prompt, count, use_cache=family != "longrope")


@families
def test_greedy_output_equals_generate(family):
    expected = [greedy(family, prompt, 24) for prompt in PROMPTS]
    texts = [prompt + output for prompt, output in zip(PROMPTS, expected, strict=True)]
    engine = tiny.engine_with(
        tiny.make_model(family), tiny.Scripted(texts, 48, (0, 0, 1, 0, None, 1, 0))
    )
    assert (
        "verifies trees" if tiny.FAMILIES[family][1] else "verifies chains, as"
    ) in engine.summary
    completions = engine.generate(PROMPTS, 24, batch_size=3)
    assert tiny.ids(completions) == expected
    assert min(completion.tau for completion in completions) > 1.4
    # The cached text is reused for a longer prompt.
    engine.generate(PROMPTS[:1], 3)
    assert tiny.ids(engine.generate([texts[0][: len(PROMPTS[0]) + 4]], 8)) == [
        greedy(family, texts[0][: len(PROMPTS[0]) + 4], 8)
    ]


@families
@torch.inference_mode()
def test_each_node_equals_a_fresh_forward_of_its_path(family):
    model = tiny.make_model(family)
    backend, prompt, taps = choose_backend(load_target(model)), list(range(3, 12)), (0, 1, 3, 4)
    parents = [0, 0, 0, 1, 2, 2, 4, 6] if backend.supports_trees else [0, 0, 1, 2]
    tree = Tree(torch.arange(20, 20 + len(parents))[None], torch.tensor([parents]))
    _, batch = tiny.prefill(backend, prompt)
    logits, states = backend.verify(batch, tree.tokens, tree.mask, taps)
    for node in range(len(parents)):
        path = [node]
        while path[0]:
            path.insert(0, parents[path[0]])
        fresh = model(
            torch.tensor([prompt + [20 + step for step in path]]),
            output_hidden_states=True,
            use_cache=False,
        )
        torch.testing.assert_close(logits[0, node], fresh.logits[0, -1], atol=2e-4, rtol=1e-4)
        if family != "mamba2":  # its tuple leaves out the embedding
            expected = torch.cat([fresh.hidden_states[tap][0, -1] for tap in taps])
            torch.testing.assert_close(states[0, node], expected, atol=2e-4, rtol=1e-4)


@families
def test_a_trained_head_drafts_for_it(family, tmp_path, cli):
    model, out = (
        tiny.save(tiny.make_model(family, vocab_size=12), tmp_path / "model"),
        tmp_path / "head",
    )
    keys = "train.max_steps=10 train.batch_tokens=80 train.evaluations=1 data.max_new_tokens=12"
    keys += " data.tokens=80 data.held_out=2"
    assert cli("train", "--cpu", "--target", model, "--out", out, *keys.split())[0] == 0
    recorded = json.loads((out / "config.json").read_text())["provenance"]["reference"]
    prompts = [[int(token) for token in prompt.split()] for prompt in recorded["prompts"]]
    completions = Engine.from_pretrained(out, device="cpu", tree_nodes=8).generate(prompts, 12)
    assert tiny.ids(completions) == tiny.ids(
        Engine.from_pretrained(None, model, device="cpu").generate(prompts, 12)
    )
    assert sum(completion.steps for completion in completions) < 11 * len(prompts)


def test_a_model_that_fails_both_probes_is_refused():
    model = tiny.make_model("gpt2")
    # Each token sees the mean of its pass, which no cache can reproduce.
    model.transformer.h[1].ln_1.register_forward_hook(
        lambda _, args, out: out + out.mean(1, keepdim=True)
    )
    with pytest.raises(DraftheadError, match=r"neither as trees nor as chains .*differ"):
        Engine.from_pretrained(None, model)


def test_the_probe_rejects_a_fast_forward_that_misses_a_change_and_says_so(caplog):
    model = tiny.make_model()
    assert "stock" not in Engine.from_pretrained(None, model).summary
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, out: out * 2)
    engine = Engine.from_pretrained(None, model)
    assert "stock" in engine.summary
    assert (
        "the torch forward is not used" in caplog.text
        and "differs from the plain path" in caplog.text
    )
    assert tiny.ids(engine.generate([[1, 2]], 12)) == [tiny.reference(model, [1, 2], 12)]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_text_side_of_a_multimodal_wrapper(family, tmp_path):
    text = tiny.make_model(family).config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
    if family == "gemma3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
        config = transformers.Gemma3Config(
            text_config=text, vision_config=vision, mm_tokens_per_image=4
        )
    else:
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
        config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    expected = tiny.reference(model, [1, 2, 3], 20)
    for source in model, tiny.save(model, tmp_path):
        engine = tiny.engine_with(
            source, tiny.Scripted([[1, 2, 3, *expected]], 48, (0, 0, None)), device="cpu"
        )
        (completion,) = engine.generate([[1, 2, 3]], 20)
        assert (completion.token_ids, completion.tau > 1.5) == (expected, True)
