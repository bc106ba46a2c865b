"""What only a real CUDA graph can show."""

import torch

import tiny
from as_gpu import needs_cuda
from drafthead.inference import Engine
from drafthead.inference.config import EngineConfig
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.cuda.capture import cuda_capture
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.loading.pretrained import load_target


@needs_cuda
def test_decoding_and_later_captures_survive_a_refused_capture(caplog):
    model = tiny.make_model("gemma2").cuda()
    prompts = tiny.random_prompts(3)
    expected = [tiny.reference(model, prompt, 8) for prompt in prompts]
    backend = choose_backend(load_target(model))
    config = EngineConfig(capture=cuda_capture(model.device))

    def reads_the_device(module, inputs):
        inputs[0].sum().item()

    with model.model.norm.register_forward_pre_hook(reads_the_device):
        refused = EngineCore(backend, None, config)
        assert tiny.ids(Engine(refused).generate(prompts, 8)) == expected
    assert not refused.runner.captured and "without graphs" in caplog.text
    assert torch.cuda.current_stream() == torch.cuda.default_stream()

    later = EngineCore(backend, None, config)
    assert tiny.ids(Engine(later).generate(prompts, 8)) == expected
    assert later.runner.captured
