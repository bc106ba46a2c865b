"""Compiles every Triton kernel for A100 and H100, as an 8B target launches it. It needs no device.

It is a program of its own, since a process that interprets Triton cannot also compile it.
"""

from importlib import import_module

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from drafthead.targets.kernels.reference import CacheWrite, Rope
from drafthead.targets.kernels.triton import launch as gpu

SHARED_MEMORY = 99 * 1024  # bytes for a block, on the smallest GPUs since Ampere


def compile_only(name, grid, **arguments):
    module, function = name.split(".")
    kernel = getattr(import_module(f"drafthead.targets.kernels.triton.{module}"), function)
    for capability in 80, 90:
        target = GPUTarget("cuda", capability, 32)
        backend = make_backend(target)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, options = bind(**arguments)
        options, signature, constants, attributes = kernel._pack_args(
            backend, arguments, bound, specialization, options
        )
        source = ASTSource(kernel, signature, constants, attributes)
        compiled = triton.compile(source, target=target, options=options.__dict__)
        assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_MEMORY
        print(name, capability)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def integers(*shape):
    return empty(*shape, dtype=torch.long)


gpu.launch = compile_only
cache = empty(16, 1 << 21, 128)
gpu.add_norm(empty(8, 4096), empty(8, 4096), empty(4096), 1e-5)
gpu.silu_mul(empty(8, 2 * 14336))
settings = Rope(empty(64, dtype=torch.float32), 1, 8, empty(40, 128), 1e-6)
gpu.rope(empty(1, 8, 48, 128), integers(1, 8), settings, CacheWrite(cache, integers(1, 8)))
tables = empty(1, 2048, dtype=torch.int32)
mask = empty(1, 32, 32, dtype=torch.bool)
gpu.attend_pages(empty(1, 32, 32, 128), cache, tables, integers(1, 1), mask, integers(1, 32))
gpu.sample(empty(2, 8, 128256), empty(2, 7, dtype=torch.float32), integers(2, 2), integers(2, 8))
gpu.gumbel(integers(2, 2), 0, 1, integers(32000))
