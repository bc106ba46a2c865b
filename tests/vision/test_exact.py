"""With images, every back end gives the tokens and the probabilities of transformers' own model."""

from unittest import mock

import pytest
import torch
from transformers import core_model_loading

import tiny
from drafthead.inference import Engine
from drafthead.inference.config import EngineConfig
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.loading import load_core
from drafthead.targets.backends.cpp import CppBackend
from drafthead.targets.backends.hf import HFBackend
from drafthead.targets.backends.hf_model import HFModel
from drafthead.targets.backends.hf_recurrent import HFRecurrentBackend
from drafthead.targets.backends.torch import TorchBackend
from drafthead.targets.loading.pretrained import load_target
from drafthead.targets.vision.vision import Vision
from drafthead.utils.errors import DraftheadError
from tiny_vision import FAMILIES, asking, picture

PROMPTS = [
    asking(picture(0), "What is it?"),
    asking("Compare ", picture(1, 24, 56), " with ", picture(2), " please."),
    asking("No image at all."),
]


def stock_backend(target):
    if target.spec.is_recurrent:
        return HFRecurrentBackend(HFModel(target), True, "the test says so")
    return HFBackend(HFModel(target))


def check(original, backend, prompts=PROMPTS, **config):
    texts = [original.answer(prompt) for prompt in prompts]
    drafter = tiny.Scripted([prompt + answer for prompt, answer in texts], 288, (0, 1, 0, None))
    engine = Engine(EngineCore(backend, drafter, EngineConfig(tree_nodes=6, **config)))
    completions = engine.generate(prompts, 12, logprobs=0)
    assert tiny.ids(completions) == [answer for _, answer in texts]
    assert min(completion.tau for completion in completions) > 1.2
    for prompt, completion in zip(prompts, completions, strict=True):
        output = original.model.generate(
            **original.inputs(prompt),
            max_new_tokens=12,
            return_dict_in_generate=True,
            output_logits=True,
        )
        expected = torch.cat(output.logits).log_softmax(-1).max(-1).values.tolist()
        assert completion.logprobs == pytest.approx(expected, abs=2e-3)
    return engine


@pytest.mark.parametrize("make", [CppBackend, TorchBackend, stock_backend])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_of_prompts_in_small_chunks(family, make, vision_model):
    original = vision_model(family)
    check(original, make(load_target(original.folder, device="cpu")), prefill_chunk=7)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_prompt_longer_than_a_pass_with_an_image_across_its_end(family, vision_model):
    original = vision_model(family)
    backend = CppBackend(load_target(original.folder, device="cpu"))
    check(original, backend, [asking("abcde" * 100, picture(0), "?")])


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_requests_that_are_preempted_keep_their_images(family, vision_model):
    original = vision_model(family)
    core = load_core("lookup", original.folder, device="cpu", tree_nodes=4)
    chunks = Engine(core).stream(PROMPTS[1], 12)
    tokens = [next(chunks).token_id for _ in range(5)]
    core.scheduler.preempt_all()
    core.kv_cache_manager.clear()
    assert tokens + [chunk.token_id for chunk in chunks] == original.answer(PROMPTS[1])[1]


@pytest.mark.parametrize("family", FAMILIES)
def test_from_a_folder_twice_from_a_model_and_from_a_processors_output(family, vision_model):
    original = vision_model(family)
    expected = [original.answer(prompt)[1] for prompt in PROMPTS]
    for source in original.folder, original.folder, original.model:
        engine = Engine.from_pretrained("lookup", source, device="cpu")
        assert "native kernel" in engine.summary
        assert tiny.ids(engine.generate(PROMPTS, 12)) == expected
    assert tiny.ids(engine.generate([original.inputs(one) for one in PROMPTS], 12)) == expected
    assert tiny.ids(engine.generate(original.inputs(PROMPTS[1]), 12)) == expected[1:2]


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5", "gemma4_both_ways"])
def test_two_pictures_behind_one_text_share_only_that_text(family, vision_model):
    original = vision_model(family)
    engine = Engine.from_pretrained("lookup", original.folder, device="cpu")
    prompts = [asking("x" * 40, picture(seed), "y" * 16) for seed in (0, 1, 0)]
    (tokens, first), (same_tokens, second), _ = map(original.answer, prompts)
    assert tokens == same_tokens and first != second
    for given in prompts, map(original.inputs, prompts):
        done = [engine.generate(prompt, 12, cache_salt=repr(given))[0] for prompt in given]
        assert tiny.ids(done) == [first, second, first]
        assert done[1].cached_tokens <= 48 and done[2].cached_tokens >= 64


def test_a_picture_is_encoded_once_in_each_scope(vision_model):
    original = vision_model()
    with mock.patch.object(Vision, "_embed", autospec=True, side_effect=Vision._embed) as embed:
        engine = Engine.from_pretrained("lookup", original.folder, device="cpu")
        for prompt in asking(picture(0), "a"), asking("Other words first. ", picture(0), "b"):
            assert engine.generate(prompt, 12)[0].token_ids == original.answer(prompt)[1]
        assert embed.call_count == 1
        engine.generate(prompt, 1, cache_salt="another user")
        assert embed.call_count == 2


def test_the_processors_options_are_the_engines_or_a_calls(vision_model):
    original = vision_model()
    options = {"do_image_splitting": False}
    whole, tiled = original.answer(PROMPTS[0], **options), original.answer(PROMPTS[0])
    assert len(whole[0]) < len(tiled[0])
    engine = Engine.from_pretrained("lookup", original.folder, processor_kwargs=options)
    for settings, (prompt, answer) in ({}, whole), ({"processor_kwargs": {}}, tiled):
        (completion,) = engine.generate(PROMPTS[0], 12, **settings)
        assert (completion.prompt_tokens, completion.token_ids) == (len(prompt), answer)
    with pytest.raises(DraftheadError, match=r"no option do_splitting.*do_image_splitting"):
        Engine.from_pretrained("lookup", original.folder, processor_kwargs={"do_splitting": False})
    with pytest.raises(DraftheadError, match="refuses image 1 of message 0 with the options"):
        engine.generate(PROMPTS[0], 1, processor_kwargs={"size": "large"})


def test_a_marker_that_the_user_types_stays_text(vision_model):
    original = vision_model()
    engine = Engine.from_pretrained("lookup", original.folder, device="cpu")
    typed, plain = (
        engine.generate(asking(picture(0), text), 1)[0] for text in ("<image>", "1234567")
    )
    assert typed.prompt_tokens == plain.prompt_tokens


def test_a_processors_output_that_does_not_fit_is_refused(vision_model):
    original = vision_model()
    engine = Engine.from_pretrained("lookup", original.folder, device="cpu")
    one, two = map(original.inputs, PROMPTS[:2])
    batch = {key: torch.cat([value, value]) for key, value in one.items()}
    for prompt, cause in [
        (batch, "must be for one prompt"),
        ({**one, "input_ids": two["input_ids"], "attention_mask": None}, "but its pixels give"),
        ({"input_ids": [1, 2], "pixel_values": one["pixel_values"]}, "image tokens"),
        ({**one, "pixel_values_videos": one["pixel_values"]}, "pixel_values_videos"),
    ]:
        with pytest.raises(DraftheadError, match=cause):
            engine.generate(prompt, 1)


def test_an_adapter_that_changes_the_vision_tower(vision_model, tmp_path):
    import peft

    from tiny_vision import Original

    original = Original(vision_model().folder)
    before = original.answer(PROMPTS[0])[1]
    config = peft.LoraConfig(r=4, target_modules=["fc1"], lora_alpha=64, init_lora_weights=False)
    adapted = peft.get_peft_model(original.model, config)
    adapted.save_pretrained(tmp_path)
    expected = original.answer(PROMPTS[0])[1]
    engine = Engine.from_pretrained("lookup", tmp_path, device="cpu")
    assert engine.generate(PROMPTS[0], 12)[0].token_ids == expected != before


def test_the_tower_loads_without_the_decoders_tables(vision_model):
    original = vision_model("gemma4")
    core = load_core(None, original.folder, device="cpu")
    read = []
    load = core_model_loading._materialize_copy

    def recording(tensor, *args, **kwargs):
        read.append(load(tensor, *args, **kwargs))
        return read[-1]

    with mock.patch.object(core_model_loading, "_materialize_copy", recording):
        Engine(core).generate(PROMPTS[0], 1)
    assert read and not [one.shape for one in read if 288 in one.shape]
