import ctypes
import gc
import os
from functools import cache

import pytest
import torch
from hypothesis import settings

# Triton reads this when it is imported, which transformers may do.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import tiny
import tiny_vision
from drafthead.cli import main

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tiny models only lose time to threads


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Kernels that tests build stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DRAFTHEAD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def memory_given_back():
    """Training tells glibc to keep freed memory, so a worker would grow by gigabytes."""
    yield
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """The folder of a tiny target with a byte tokenizer and a chat template."""
    model = tiny.make_model(vocab_size=257, eos_token_id=256, max_position_embeddings=256)
    return tiny.save(model, tmp_path_factory.mktemp("chat-model"), tiny.byte_tokenizer())


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    """Four layers and twelve tokens, with no BOS, EOS, mask token or template."""
    model = tiny.make_model(vocab_size=12, max_position_embeddings=48)
    return tiny.save(model, tmp_path_factory.mktemp("toy-model"), tiny.word_tokenizer(12))


@pytest.fixture(scope="session")
def toy_head(toy_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("toy-head")
    assert main(["train", "--cpu", "--target", toy_model, "--out", str(out)]) == 0
    return out


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its status, stdout and stderr."""

    def run(*words):
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Gives a family's tiny vision-language model, as transformers loads it from its folder."""
    return cache(
        lambda family="smolvlm": tiny_vision.Original(
            tiny_vision.save(family, tmp_path_factory.mktemp(family))
        )
    )
