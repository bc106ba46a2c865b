import pytest
import torch

import as_gpu
from fake_cuda import fake_cuda


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    """Makes the CPU do without the shortcuts that a GPU lacks."""
    as_gpu.no_cpu_shortcuts(monkeypatch)


@pytest.fixture
def fake_gpu(monkeypatch):
    with fake_cuda(monkeypatch) as gpu:
        yield gpu


@pytest.fixture
def cuda(request):
    """Gives the real device if there is one, and otherwise its stand-in."""
    if not torch.cuda.is_available():
        request.getfixturevalue("fake_gpu")
    return torch.device("cuda", 0)
