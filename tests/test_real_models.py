"""On downloaded models.

The figures of the standard workload come from `drafthead bench`, not from here.
"""

import random
import subprocess
import sys

import pytest
import torch
import transformers

import tiny
from drafthead.heads.checkpoint import load_head
from drafthead.inference import Engine
from drafthead.inference.loading import load_core
from drafthead.targets.chat.template import Template
from drafthead.training.data.generation.pages import draw_page
from tiny_vision import asking

PROMPTS = [
    "Write a Python function that reverses a string.",
    "Name three rivers, and say where each one ends.",
]


@pytest.fixture(scope="module")
def core():
    return load_core("smollm2-135m", device="cpu", tree_nodes=8)


def test_the_shipped_head_drafts_well_and_changes_nothing(core):
    completions, target = Engine(core).generate(PROMPTS, 40), core.target.as_hf()
    assert tiny.ids(completions) == [
        tiny.reference(target.model, Template(target).encode(prompt), 40) for prompt in PROMPTS
    ]
    assert [done.text for done in completions] == [
        target.decode(done.token_ids) for done in completions
    ]
    assert min(done.tau for done in completions) > 1.5


def test_the_larger_shipped_head_opens_by_name():
    stored = load_head("smollm2-1.7b")
    assert stored.target_name == "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    assert all(weight.isfinite().all() for weight in stored.head.parameters())


def test_seeded_samples_equal_plain_decoding(core):
    engine, plain, settings = (
        Engine(core),
        Engine(core.without_drafter()),
        {"temperature": 0.8, "top_p": 0.9, "seed": 1},
    )
    assert tiny.ids(engine.generate(PROMPTS, 24, **settings)) == tiny.ids(
        plain.generate(PROMPTS, 24, **settings)
    )


def test_smolvlm_reads_a_page_as_generate_does():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    options = {"do_image_splitting": False}
    page = draw_page("The ferry leaves at nine. The ferry returns at five.", random.Random(0))
    messages = asking(page, "Transcribe this page.")
    engine = Engine.from_pretrained(target=name, device="cpu", processor_kwargs=options)
    (done,) = engine.generate(messages, 16)
    assert "native kernel" in engine.summary and "ferry" in done.text
    inputs = transformers.AutoProcessor.from_pretrained(name).apply_chat_template(
        messages,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    expected = model.generate(**inputs, max_new_tokens=16)[0, inputs["input_ids"].shape[1] :]
    assert done.token_ids == expected.tolist()


def test_gpt2_a_base_model_without_a_template():
    gpt2 = "openai-community/gpt2"
    core = load_core(None, gpt2, device="cpu", tree_nodes=4, draft_model=gpt2)
    (done,) = Engine(core).generate(["The old lighthouse"], 16)
    assert done.token_ids == tiny.reference(
        core.target.model, core.target.tokenizer.encode("The old lighthouse"), 16
    )
    assert done.tau > 1.5


TRAIN_AND_AUDIT = """
import sys
from drafthead.cli import main

target, folder = sys.argv[1:]
for kind in "eagle3", "eagle", "medusa", "mtp", "dflash":
    out = f"{folder}/{kind}"
    assert main(["train", "--target", target, "--out", out, f"head.kind={kind}"]) == 0, kind
    for dtype in "float32", "bfloat16", "float16":
        assert main(["audit", "--head", out, "--dtype", dtype]) == 0, (kind, dtype)
"""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_train_and_audit_on_cuda(toy_model, tmp_path):
    # Accelerate keeps one device for a process, and the other tests train on the CPU.
    command = [sys.executable, "-c", TRAIN_AND_AUDIT, toy_model, tmp_path]
    reports = subprocess.check_output(command, text=True)
    for dtype in "float32", "bfloat16", "float16":
        assert reports.count(f" {dtype} on cuda") == 5
