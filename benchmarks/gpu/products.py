"""Times torch's int4 product against bfloat16, for check.py."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.benchmarks.gpu.bench import llama_config, tiny_config
from drafthead.benchmarks.gpu.report import Report
from drafthead.evaluation.timing import seconds
from drafthead.inference.cuda.capture import cuda_capture
from drafthead.targets.backends.select import logit_error
from drafthead.targets.kernels.cpu.quantize import BLOCK_SIZE

_ROWS = (1, 8, 32, 64, 256)
_LAYERS = 8  # in one timing, so that its launch and its wait count for little
_INNER_TILES = 8  # of torch's int4 layout
_ROUNDING = 0.02


class Product(NamedTuple):
    run: Callable[[Tensor], Tensor]
    weight: Tensor  # float32 [outputs, inputs]: what it stands for


def _bfloat16(outputs: int, inputs: int) -> Product:
    weight = torch.randn(outputs, inputs).bfloat16()
    return Product(partial(torch.nn.functional.linear, weight=weight), weight.float())


def _int4(outputs: int, inputs: int) -> Product:
    """Converts our own format. Torch stores a value plus 8, and an offset beside each scale."""
    values = torch.randint(-8, 8, (outputs, inputs), dtype=torch.int8)
    scales = torch.rand(outputs, inputs // BLOCK_SIZE).half()
    unsigned = (values + 8).to(torch.uint8)
    scales_offsets = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).bfloat16().contiguous()
    if values.is_cuda:
        pairs = unsigned[:, ::2] << 4 | unsigned[:, 1::2]
        packed = torch._convert_weight_to_int4pack(pairs, _INNER_TILES)
        multiply = torch._weight_int4pack_mm
    else:
        packed = torch._convert_weight_to_int4pack_for_cpu(unsigned.int(), _INNER_TILES)
        multiply = torch._weight_int4pack_mm_for_cpu
    weight = values * scales.float().repeat_interleave(BLOCK_SIZE, 1)
    return Product(lambda x: multiply(x, packed, BLOCK_SIZE, scales_offsets), weight)


def _layer_shapes(report: Report) -> list[tuple[int, int]]:
    """Lists the outputs and inputs of the joined weights, which even in int4 outgrow an L2 cache."""
    config = llama_config() if report.on_gpu else tiny_config()
    hidden = config.hidden_size
    inner = config.intermediate_size
    qkv = hidden + 2 * config.num_key_value_heads * config.head_dim
    return [(qkv, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)]


def _measure(report: Report, name: str, layer: list[Product], rows: int) -> float:
    """Checks a layer's products, and returns the microseconds that they take."""
    inputs = [torch.randn(rows, product.weight.shape[1]).bfloat16() for product in layer]
    pairs = list(zip(layer, inputs, strict=True))
    agrees = all(logit_error(one.run(x), x.float() @ one.weight.T) <= _ROUNDING for one, x in pairs)
    report.require(f"{name} products agree with their weights in float32", agrees)

    def work() -> None:
        for product, x in pairs * _LAYERS:
            product.run(x)

    timed = cuda_capture(report.device)(work) if report.on_gpu else work
    return 1e6 * min(seconds(timed, report.device) for _ in range(3)) / _LAYERS


@torch.inference_mode()
def products(report: Report) -> None:
    torch.manual_seed(0)
    with report.device:
        for name, make in ("bfloat16", _bfloat16), ("int4", _int4):
            layer = [make(*shape) for shape in _layer_shapes(report)]
            times = {f"{rows} rows": _measure(report, name, layer, rows) for rows in _ROWS}
            report.record(f"{name}, microseconds for a layer", times)
