"""Every build of the kernel that this processor can run, against float64 and against itself."""

import itertools
from dataclasses import replace

import pytest
import torch

from drafthead.targets.kernels.cpu import build
from drafthead.targets.kernels.cpu import matrix as cpu
from drafthead.targets.kernels.cpu import stack as cpu_stack
from drafthead.targets.kernels.cpu.quantize import Quantized, quantize
from drafthead.targets.kv_cache.dense import DenseKVCache
from drafthead.targets.kv_cache.layout import causal

pytestmark = pytest.mark.skipif(build.compiler() is None, reason="needs a C++ compiler")

FORMATS = ["float32", "float16", "bfloat16", "int8", "int4"]
# Each instruction set, with the processor's flag that it needs and the options that rule out better
# ones.
X86_BUILDS = {
    "avx512-vnni": ("avx512_vnni", []),
    "avx512": ("avx512bw", ["-mno-avx512vnni"]),
    "avx2-vnni": ("avx_vnni", ["-mno-avx512f"]),
    "avx2": ("avx2", ["-mno-avx512f", "-mno-avxvnni"]),
    "portable": ("sse2", ["-mno-avx"]),
}
RUNNABLE = [name for name, (flag, _) in X86_BUILDS.items() if flag in build.processor().split()]
CPU = torch.device("cpu")


@pytest.fixture(scope="module", params=RUNNABLE or ["native"], autouse=True)
def instruction_set(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param != "native":
            command = [*build.compiler(), *X86_BUILDS[request.param][1]]
            kernel = build._load(build._build(command, build.cache_folder()))
            patch.setattr(cpu, "library", lambda: kernel)
            assert cpu.instruction_set() == request.param
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def random_weight(outputs, inputs, format):
    weight = torch.randn(outputs, inputs) / inputs**0.5
    return quantize(weight, format) if "int" in format else weight.to(getattr(torch, format))


def in_float64(weight):
    return (weight.dequantize() if isinstance(weight, Quantized) else weight).double()


def rounded_to_int8(x):
    blocks = x.unflatten(-1, (-1, 32))
    peak = blocks.abs().amax(-1, keepdim=True)
    values = (blocks * (torch.tensor(127.0) / peak)).round().nan_to_num()
    return (values.double() * peak.double() / 127).flatten(-2)


@pytest.mark.parametrize("format", FORMATS)
def test_products_equal_float64_and_have_the_same_bits_in_any_batch(format):
    shapes = [(70, 32), (33, 1056)] if "int" in format else [(1, 1), (70, 37), (33, 1056)]
    for (outputs, inputs), biased in itertools.product(shapes, (False, True)):
        weight = random_weight(outputs, inputs, format)
        bias = torch.randn(outputs) if biased else None
        matrix = cpu.Matrix(weight, bias)
        x = torch.randn(inputs, 205).T
        x[3] = 0
        seen = rounded_to_int8(x) if "int" in format else x.double()
        expected = seen @ in_float64(weight).T + (bias if biased else 0)
        torch.set_num_threads(3)
        whole = matrix(x)
        torch.testing.assert_close(whole.double(), expected, atol=1e-5, rtol=1e-5)
        torch.set_num_threads(1)
        for tokens in range(1, 27):
            assert torch.equal(matrix(x[-tokens:]), whole[-tokens:])


@pytest.mark.parametrize("format", FORMATS)
def test_rows_come_back_exactly_from_a_copy_of_the_stated_size(format):
    weight = random_weight(64, 96, format)
    matrix = cpu.Matrix(weight)
    ids = torch.randperm(64).view(2, 32)
    assert torch.equal(matrix.rows(ids).double(), in_float64(weight)[ids])
    bits = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8.5, "int4": 4.5}[format]
    assert matrix.nbytes == 64 * 96 * bits / 8
    for id in -1, 64:
        with pytest.raises(IndexError):
            matrix.rows(torch.tensor([id]))


@pytest.mark.parametrize(
    ("format", "value"), [("int8", -128), ("int8", 127), ("int4", -8), ("int4", 7)]
)
def test_the_largest_integers_do_not_overflow_and_nan_is_not_lost(format, value):
    values = torch.full((1, 32), value, dtype=torch.int8)
    matrix = cpu.Matrix(Quantized(format, values, torch.ones(1, 1).half()))
    x = torch.tensor([[127.0], [-127.0], [1.0]]).repeat(1, 32)
    x[2, 5] = torch.nan
    expected = torch.tensor([[127.0], [-127.0], [torch.nan]]) * 32 * value
    torch.testing.assert_close(matrix(x), expected, atol=0, rtol=0, equal_nan=True)


def test_float16_extremes_are_widened_exactly():
    weight = torch.tensor([[-1.001, 3e-7, 65504.0, 0.0]]).half().T
    assert torch.equal(cpu.Matrix(weight)(torch.ones(1)), weight[:, 0].float())


def random_stack(format, heads, kv_heads, width, hidden):
    def matrix(outputs, inputs):
        return cpu.Matrix(random_weight(outputs, inputs, format))

    def layer():
        return cpu_stack.Layer(
            attention_norm=torch.rand(hidden) + 0.5,
            q=matrix(heads * width, hidden),
            k=matrix(kv_heads * width, hidden),
            v=matrix(kv_heads * width, hidden),
            out=matrix(hidden, heads * width),
            mlp_norm=torch.rand(hidden) + 0.5,
            gate=matrix(3 * hidden, hidden),
            up=matrix(3 * hidden, hidden),
            down=matrix(hidden, 3 * hidden),
        )

    layers = [layer(), replace(layer(), q_norm=torch.rand(width) + 2, k_norm=torch.rand(width) + 1)]
    geometry = cpu_stack.Geometry(
        heads, kv_heads, 1e-5, 100 ** -torch.linspace(0, 1, width // 2), 1.1
    )
    norm = torch.rand(hidden) + 0.5
    return cpu_stack.Stack(layers, geometry, norm), layers, geometry, norm


def reference(layers, geometry, final_norm, x):
    """A causal forward of x [tokens, hidden] in float64."""

    def linear(matrix, x):
        return x @ matrix.rows(torch.arange(matrix.outputs)).double().T

    def norm(x, weight):
        if weight is None:
            return x
        return x * (x.square().mean(-1, keepdim=True) + geometry.epsilon).rsqrt() * weight

    def split(x):
        return x.view(len(x), -1, geometry.width).transpose(0, 1)

    def rotate(x):
        angles = (torch.arange(x.shape[1])[:, None] * geometry.frequencies).double()
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles) * geometry.rotary_scale
        return torch.cat([turned.real, turned.imag], -1)

    x = x.double()
    for layer in layers:
        normed = norm(x, layer.attention_norm)
        q = rotate(norm(split(linear(layer.q, normed)), layer.q_norm))
        k = rotate(norm(split(linear(layer.k, normed)), layer.k_norm))
        v = split(linear(layer.v, normed))
        mixed = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=True
        )
        x = x + linear(layer.out, mixed.transpose(0, 1).flatten(1))
        normed = norm(x, layer.mlp_norm)
        x = x + linear(
            layer.down,
            torch.nn.functional.silu(linear(layer.gate, normed)) * linear(layer.up, normed),
        )
    return norm(x, final_norm)


def prefill(stack, cache, id, x, keep=None):
    cache.truncate(id, 0)
    output, _ = stack(x[None].clone(), cache.layout([id], causal(1, len(x), CPU)), keep=keep)
    cache.truncate(id, len(x))
    return output[0]


@pytest.mark.parametrize(
    ("format", "heads", "kv_heads", "width", "hidden", "tolerance"),
    [
        ("float32", 6, 2, 64, 64, 1e-5),
        ("bfloat16", 5, 1, 12, 37, 1e-5),
        ("float16", 2, 2, 80, 40, 1e-5),
        ("int8", 4, 2, 16, 64, 0.05),
        ("int4", 3, 3, 32, 32, 0.05),
    ],
)
def test_a_forward_equals_float64(format, heads, kv_heads, width, hidden, tolerance):
    stack, *parts = random_stack(format, heads, kv_heads, width, hidden)
    x = torch.randn(150, hidden)
    expected = reference(*parts, x)
    errors = (prefill(stack, DenseKVCache(), 0, x) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.mean() < tolerance
    assert errors.max() < 4 * tolerance


@pytest.mark.parametrize(
    ("format", "heads", "kv_heads", "width"), [("bfloat16", 3, 1, 64), ("int8", 4, 4, 8)]
)
def test_a_token_has_the_same_bits_as_a_tree_node_a_plain_step_or_part_of_a_prefill(
    format, heads, kv_heads, width
):
    stack, *_ = random_stack(format, heads, kv_heads, width, 32)
    texts = [torch.randn(length, 32) for length in (131, 35, 7)]
    depth = 6
    torch.set_num_threads(1)
    expected = torch.stack([prefill(stack, DenseKVCache(), 0, text)[-depth:] for text in texts])
    assert torch.equal(prefill(stack, DenseKVCache(), 0, texts[0], keep=2), expected[0, -2:])

    torch.set_num_threads(3)
    cache = DenseKVCache()
    for id, text in enumerate(texts):
        prefill(stack, cache, id, text[:-depth], keep=0)
    # Each text's last tokens are one path among the nodes of a random tree.
    size = 45
    nodes = torch.randn(len(texts), size, 32)
    mask = torch.eye(size, dtype=torch.bool).repeat(len(texts), 1, 1)
    paths = [[0, *sorted((torch.randperm(size - 1)[: depth - 1] + 1).tolist())] for _ in texts]
    for row, path in enumerate(paths):
        nodes[row, path] = texts[row][-depth:]
        for node in range(1, size):
            parent = path[path.index(node) - 1] if node in path else int(torch.randint(node, ()))
            mask[row, node] |= mask[row, parent]
    ids = list(range(len(texts)))
    output, _ = stack(nodes, cache.layout(ids, mask))
    for row, path in enumerate(paths):
        assert torch.equal(output[row, path], expected[row])

    torch.set_num_threads(2)
    cache.commit(ids, [path[:3] for path in paths])
    for step in range(3, depth):
        x = torch.stack([text[step - depth] for text in texts])[:, None]
        output, _ = stack(x, cache.layout(ids, causal(len(texts), 1, CPU)))
        assert torch.equal(output[:, 0], expected[:, step])
        cache.advance(ids, [1] * len(texts))
