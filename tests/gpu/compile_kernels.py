"""Compiles every Triton kernel as an 8B target launches it, and checks what it takes of a GPU.

It needs no device. It is a program, since a process that interprets Triton cannot also compile it.
"""

import re
import subprocess
import tempfile
from importlib import import_module

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from drafthead.targets.kernels.reference import CacheWrite, Rope
from drafthead.targets.kernels.triton import launch
from drafthead.targets.kv_cache.batch import StaticBatch
from drafthead.targets.kv_cache.cache import KVCache
from drafthead.targets.kv_cache.layout import AttentionLayout

SHARED_MEMORY = 99 * 1024  # bytes for a block, on the smallest GPUs since Ampere
MOST_SPILLED = 512  # bytes of a thread's stack
CAPABILITIES = {torch.bfloat16: (80, 90), torch.float32: (86,)}


def stack_bytes(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def compile_only(name, grid, **arguments):
    module, function = name.split(".")
    kernel = getattr(import_module(f"drafthead.targets.kernels.triton.{module}"), function)
    for capability in CAPABILITIES[torch.get_default_dtype()]:
        target = GPUTarget("cuda", capability, 32)
        backend = make_backend(target)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, options = bind(**arguments)
        options, signature, constants, attributes = kernel._pack_args(
            backend, arguments, bound, specialization, options
        )
        source = ASTSource(kernel, signature, constants, attributes)
        compiled = triton.compile(source, target=target, options=options.__dict__)
        shared, spilled = compiled.metadata.shared, stack_bytes(compiled.asm["cubin"])
        print(name, capability, shared, spilled)
        assert shared <= SHARED_MEMORY and spilled <= MOST_SPILLED, (name, shared, spilled)


def integers(*shape):
    return torch.empty(shape, dtype=torch.long)


def floats(*shape):
    return torch.empty(shape, dtype=torch.float32)


def attend(head_dim=128):
    mask = torch.empty(1, 32, 32, dtype=torch.bool)
    layout = AttentionLayout(StaticBatch(KVCache(1), integers(1, 1), integers(1, 8192).int()), mask)
    query = torch.empty(1, 32, 32, head_dim)
    launch.paged_attention(layout, mask, integers(1, 32))(query, cache(head_dim))


def cache(head_dim=128):
    return torch.empty(1 << 14, 32 * 16, 16, head_dim)[:, :16]


launch.launch = compile_only
torch.set_default_device("meta")
torch.set_default_dtype(torch.float32)
attend()
torch.set_default_dtype(torch.bfloat16)
for head_dim in 128, 256, 512:
    attend(head_dim)
launch.add_norm(torch.empty(8, 4096), torch.empty(8, 4096), torch.empty(4096), 1e-5)
launch.silu_mul(torch.empty(8, 2 * 14336))
settings = Rope(floats(64), 1, 8, torch.empty(40, 128), 1e-6)
write = CacheWrite(cache(), integers(1, 8), integers(1, 8))
launch.rope(torch.empty(1, 8, 48, 128), integers(1, 8), settings, write)
launch.sample(torch.empty(2, 8, 128256), floats(2, 7), integers(2, 2), integers(2, 8))
launch.gumbel(integers(2, 2), 0, 1, integers(32000))
