"""On a CPU, the KV cache stays within a share of the memory."""

import math
import random
from types import SimpleNamespace

import psutil
import pytest

import tiny
from drafthead.inference import Engine
from drafthead.inference.loading import load_core
from drafthead.targets.kv_cache.dense import DenseKVCache
from drafthead.training.data.generation.teacher import Teacher

PROMPTS = [random.Random(n).choices(range(8), k=n) for n in (3, 4, 5, 6, 7, 400, 8, 9)]


@pytest.mark.parametrize("user", ["engine", "writer"])
def test_a_long_prompt_waits_and_does_not_lengthen_a_full_batch(user, monkeypatch):
    model = tiny.make_model(vocab_size=8, max_position_embeddings=512)
    model.generation_config.eos_token_id = None
    config = model.config
    slot_bytes = 2 * 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    memory = SimpleNamespace(total=4 * 600 * slot_bytes)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    core = load_core(None, model, device="cpu")
    assert core.config.dense_slots == 600

    sizes = []
    commit = DenseKVCache.commit

    def measured(cache, *arguments):
        sizes.append(cache.nbytes)
        commit(cache, *arguments)

    monkeypatch.setattr(DenseKVCache, "commit", measured)
    if user == "engine":
        answers = tiny.ids(Engine(core).generate(PROMPTS, 6))
    else:
        examples = Teacher(core.backend, (), 8, 512).answer(
            PROMPTS, 6, 0, random.Random(0), math.inf
        )
        answers = [example.tokens[example.start :].tolist() for example in examples.values()]
    assert answers == [tiny.reference(model, prompt, 6) for prompt in PROMPTS]
    assert max(sizes) <= 2 * 600 * slot_bytes  # without the limit, 8 rows of 512
