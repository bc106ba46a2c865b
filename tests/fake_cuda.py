"""A stand-in for CUDA, on which the code that asks for a device's type runs as on a GPU.

Tensors lie on the CPU, and a mark on their storage says that they are on the device. As on a real
one, mixing the two kinds is an error. torch stands in for Triton, and a recording for a graph.
"""

import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import torch._dynamo  # imported later, this and transformers would keep the stand-ins
import transformers.generation.utils  # noqa: F401
from torch.overrides import TorchFunctionMode

from as_gpu import Recording
from drafthead.inference.sampling import noise
from drafthead.inference.sampling.sampler import Sampler, Stages
from drafthead.targets.kernels import select
from drafthead.targets.kernels.triton import launch

CUDA = torch.device("cuda", 0)
_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_READS = {"cpu", "item", "tolist", "__bool__", "__float__", "__index__", "__int__"}
_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
_INDEXING = {"__getitem__", "__setitem__"}  # a tensor on the device may have indices on the host
# The kernels themselves, under other identities.
KERNELS = select.Kernels(*map(partial, vars(select.REFERENCE).values()))


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _on_device(x):
    return hasattr(x.untyped_storage(), "on_device")


def _is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def _placed(result, on_device=True):
    for x in _tensors([result]) if on_device else ():
        x.untyped_storage().on_device = True
    return result


class _Device(TorchFunctionMode):
    sync_debug_mode = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        name = function.__name__
        if name == "__get__":
            name = function.__self__.__name__
            is_faked = name in _PROPERTIES and _on_device(args[0])
            return _PROPERTIES[name] if is_faked else function(*args)
        if function is torch.device or name == "_parse_to":
            return function(*args, **kwargs)
        places = {
            _on_device(x) for x in _tensors([*args, *kwargs.values()]) if x.ndim or _on_device(x)
        }
        if True in places and name in _READS and self.sync_debug_mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        if name in ("to", "cuda", "cpu"):
            return self._move(name, *args, **kwargs)
        if name == "numpy" and True in places and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if len(places) > 1 and not (
            name in _MAY_MIX or (name in _INDEXING and _on_device(args[0]))
        ):
            raise RuntimeError(f"{name} found at least two devices, cuda:0 and cpu")
        on_device = True in places
        if kwargs.get("device") is not None:
            on_device = _is_cuda(kwargs["device"])
            kwargs["device"] = "cpu" if on_device else kwargs["device"]
        return _placed(function(*args, **kwargs), on_device)

    def _move(self, name, x, *args, copy=False, **kwargs):
        device, dtype, *_ = (
            torch._C._nn._parse_to(*args, **kwargs) if name == "to" else (name, None)
        )
        if args and isinstance(args[0], torch.Tensor):
            device = CUDA if _on_device(args[0]) else "cpu"
        on_device = _on_device(x) if device is None else _is_cuda(device)
        return _placed(x.to(dtype or x.dtype, copy=copy or on_device != _on_device(x)), on_device)


class _Graph(Recording):
    def __init__(self):
        super().__init__(lambda: None)

    def pool(self):
        return (0, 1)

    def replay(self):
        with torch._C.DisableTorchFunction():
            self()


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    device = property(lambda self: self._device)


def _sample(logits, settings, keys, depths):
    size = logits.shape[-1]
    sampler = Sampler([], size, logits.device)
    stages = Stages(sampling=True, top_k=size, top_p=True, min_p=True)
    sampler.bind(stages, {"numbers": settings, "keys": keys})
    processed = sampler.process(logits)
    return processed if depths is None else sampler.draw(processed, depths)


def _gumbel(keys, stream, depth, tokens):
    return noise.gumbel(keys[:, 0], stream, keys[:, 1:] + depth, tokens)


@contextmanager
def fake_cuda(monkeypatch):
    """Yields the device's settings, which a test may change: its capability and its memory."""
    mode = _Device()
    gpu = SimpleNamespace(capability=(9, 0), free=1 << 26, peak=0, mode=mode)
    functions = {
        "CUDAGraph": _Graph,
        "graph": lambda graph, *_, **__: graph,
        "Stream": lambda device: object(),
        "stream": lambda stream: nullcontext(),
        "device": lambda device: nullcontext(),
        "get_sync_debug_mode": lambda: mode.sync_debug_mode,
        "set_sync_debug_mode": partial(setattr, mode, "sync_debug_mode"),
        "get_device_capability": lambda device: gpu.capability,
        "mem_get_info": lambda device=None: (gpu.free, gpu.free),
        "reset_peak_memory_stats": lambda device: None,
        "memory_allocated": lambda device: 0,
        "max_memory_allocated": lambda device=None: gpu.peak,
        "max_memory_reserved": lambda: gpu.peak,
        "memory_stats": lambda: {"num_ooms": 0},
    }
    for name, function in functions.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch, "Generator", _Generator)
    monkeypatch.setattr(select, "find_spec", lambda name: True)
    monkeypatch.setattr(select, "TRITON", KERNELS)
    monkeypatch.setattr(launch, "sample", _sample)
    monkeypatch.setattr(launch, "gumbel", _gumbel)
    with mode:
        yield gpu
