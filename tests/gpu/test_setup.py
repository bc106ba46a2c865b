"""What loading does on a GPU that is old, short of memory or has a broken kernel."""

import gc
import random
import threading
import weakref

import pytest
import torch

import tiny
from as_gpu import random_drafter, references, small
from drafthead import DraftheadError
from drafthead.inference import Engine
from drafthead.inference.config import EngineConfig
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.cuda.capture import count_waits, cuda_capture
from drafthead.inference.cuda.graphs import Graphs
from drafthead.inference.cuda.setup import cuda_core, warm_up
from drafthead.inference.loading import load_core
from drafthead.inference.request import Request, SamplingParams
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.kernels.select import REFERENCE
from drafthead.targets.kernels.triton import launch
from drafthead.targets.kv_cache import cache
from drafthead.targets.loading.pretrained import load_target
from drafthead.training.data.generation.local_teacher import LocalTeacher

pytestmark = pytest.mark.usefixtures("fake_gpu")
TOKEN_BYTES = 2 * 2 * 2 * 8 * 4  # layers, keys and values, heads, head_dim and float32


def core_with_head(model, **settings):
    backend = choose_backend(load_target(model))
    drafter = random_drafter(model, "eagle3", backend.target)
    return cuda_core(backend, drafter, EngineConfig(lookup=True, **settings))


def capacity(core):
    return core.kv_cache_manager.max_length // 16 * 16


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


def test_after_the_warm_up_no_usual_request_captures_a_graph(caplog):
    model = small().cuda()
    core = core_with_head(model, max_batch_size=2, kv_cache_tokens=256)
    graphs = core.runner.graphs
    assert not graphs.steps and not graphs.prefills.graphs
    warm_up(core)
    captured = {*graphs.steps, *graphs.prefills.graphs}
    first = next(iter(graphs.steps))
    assert (first.rows, first.spec.plan.nodes, first.spec.num_logprobs) == (2, 32, 8)

    engine, plain = Engine(core), Engine(EngineCore(core.backend, None, EngineConfig()))
    prompts = [[1, 2] * 40, [3]]
    assert tiny.ids(engine.generate(prompts, 30)) == references(model, prompts, 30)
    for settings in (
        {"temperature": [0, 1.2], "top_p": 0.8},
        {"temperature": 0.8, "top_k": 5, "repetition_penalty": 1.2, "logprobs": 2},
    ):
        ours, theirs = (
            one.generate(prompts, [5, 8], seed=1, **settings) for one in (engine, plain)
        )
        assert tiny.ids(ours) == tiny.ids(theirs)
    assert ours[0].logprobs == pytest.approx(theirs[0].logprobs, abs=1e-4)
    assert {*graphs.steps, *graphs.prefills.graphs} == captured and not caplog.messages


def test_a_gpu_older_than_ampere_tries_no_triton_kernel(fake_gpu, monkeypatch):
    fake_gpu.capability = (7, 5)
    monkeypatch.setattr(launch, "sample", None)
    model = small().cuda()
    core = core_with_head(model, tree_nodes=3)
    assert core.backend.kernels == core.drafter.kernels == REFERENCE
    assert core.target.fallbacks.dropped == ["Triton"] and not core.config.fused_sampling
    assert tiny.ids(Engine(core).generate([[1]], 6)) == references(model, [[1]], 6)
    assert core.runner.captured


def test_loading_names_what_does_not_work_and_goes_on(monkeypatch):
    monkeypatch.setattr(launch, "sample", lambda *_: 1 / 0)
    monkeypatch.setattr("drafthead.inference.cuda.head_kernels._norm", lambda *_: torch.neg)
    core = core_with_head(small().cuda(), tree_nodes=3)
    assert "without the Triton kernel sample, Triton in the head's layers" in core.summary
    assert core.drafter.kernels == REFERENCE and not core.config.fused_sampling


@pytest.mark.parametrize(
    ("step", "expected"), [(0, 3200), (1600, 2400), (6400, 1600), (None, 1600)]
)
def test_the_largest_steps_memory_is_set_aside_before_the_cache_is_sized(
    step, expected, fake_gpu, monkeypatch
):
    fake_gpu.free = 6400 * TOKEN_BYTES
    ran = []

    def run(self, key, sequences):
        ran.append((key.rows, key.spec.plan.nodes, key.stages.penalties))
        fake_gpu.peak = out_of_memory() if step is None else step * TOKEN_BYTES

    monkeypatch.setattr(Graphs, "_run", run)
    core = load_core("lookup", small().cuda())
    assert ran == [(32, 8, True)] and capacity(core) == expected
    assert core.kv_cache_manager.target_cache.buffers  # so a second engine sees what is left


def test_a_cache_that_does_not_fit_is_halved_unless_its_size_was_asked_for(fake_gpu, monkeypatch):
    fake_gpu.free = 6400 * TOKEN_BYTES
    zeros = cache._zeros
    monkeypatch.setattr(
        cache,
        "_zeros",
        lambda shape, like: (out_of_memory if shape[0] > 60 else zeros)(shape, like),
    )
    model = small().cuda()
    assert capacity(load_core(None, model)) == 800
    with pytest.raises(DraftheadError, match=r"no room for a KV cache of 2,000.*kv_cache_tokens"):
        load_core(None, model, kv_cache_tokens=2000)


def test_a_step_without_room_is_split_and_only_a_request_that_has_none_alone_fails():
    model = small("gpt2").cuda()
    core = load_core(None, model, max_batch_size=4)
    verify = core.backend.verify

    def within_memory(batch, tokens, *arguments):
        tables = batch.on_device(1, tokens.device)[1]
        return verify(batch, tokens, *arguments) if tables.numel() <= 16 else out_of_memory()

    core.backend.verify = within_memory
    warm_up(core)
    prompts = [[1], [2] * 300, [3], [4]]
    core.add(Request(id, tuple(prompt), SamplingParams(5)) for id, prompt in enumerate(prompts))
    done = tiny.finish(core)
    assert isinstance(done.pop(1).error, torch.OutOfMemoryError)
    assert {id: output.completion.token_ids for id, output in done.items()} == {
        id: tiny.reference(model, prompts[id], 5) for id in (0, 2, 3)
    }
    assert core.runner.captured and tiny.is_idle(core)


def test_only_the_capture_runs_on_the_graphs_stream_and_it_collects_no_garbage(monkeypatch):
    seen, streams = [], []

    class OnStream:
        def __init__(self, stream):
            self.stream = stream

        def __enter__(self):
            streams.append(self.stream)

        def __exit__(self, *_):
            streams.pop()

    monkeypatch.setattr(torch.cuda, "stream", OnStream)
    cuda_capture(torch.device("cuda"))(lambda: seen.append((len(streams), gc.isenabled())))
    assert seen == [(0, True), (1, False)] and gc.isenabled()


def test_another_threads_reads_neither_fail_nor_count_during_a_rehearsal(fake_gpu):
    x, read = torch.ones(1, device="cuda"), []

    def reads():
        with fake_gpu.mode:
            read.append(x.item())

    def work():
        thread = threading.Thread(target=reads)
        thread.start()
        thread.join()

    assert (count_waits(work), count_waits(x.item), read) == (0, 1, [1])


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_data_from_graphs_equals_a_cpus_and_a_second_round_captures_nothing(family):
    def teacher_of(model):
        return LocalTeacher(choose_backend(load_target(model)), (1, 2), 3, 40)

    def answers(teacher):
        examples = teacher.answer(tiny.random_prompts(5), 6, 0.8, random.Random(0), torch.inf)
        return [vars(each) for each in examples.values()]

    expected = answers(teacher_of(small(family, vocab_size=48)))
    teacher = teacher_of(small(family, vocab_size=48).cuda())
    first = answers(teacher)
    captured = list(teacher._core.runner.graphs.steps)
    torch.testing.assert_close(first, expected, atol=2e-2, rtol=2e-2)
    torch.testing.assert_close(answers(teacher), first, atol=0, rtol=0)
    assert captured and list(teacher._core.runner.graphs.steps) == captured
    assert capacity(teacher._core) == 256  # the least, as three texts of 40 tokens need less

    buffers = [*map(weakref.ref, teacher._core.kv_cache_manager.target_cache.buffers.values())]
    del teacher
    gc.collect()
    assert buffers and not any(
        buffer() is not None for buffer in buffers
    )  # training needs the room
