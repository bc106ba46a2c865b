"""Every build of the kernel that this processor can run, against float64 and against itself."""

import itertools
from array import array
from types import SimpleNamespace

import gguf
import pytest
import torch

from drafthead.targets.kernels.cpu import build
from drafthead.targets.kernels.cpu import matrix as cpu
from drafthead.targets.kernels.cpu.quantize import Quantized, quantize
from drafthead.targets.kernels.cpu.stack import Stack
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVCache, KVSequence
from drafthead.targets.kv_cache.layout import AttentionLayout, causal
from drafthead.targets.models.spec import AttentionSpec, DecoderSpec, LayerSpec, MlpSpec, RopeSpec
from drafthead.tests.random_blocks import random_blocks

pytestmark = pytest.mark.skipif(build.compiler() is None, reason="needs a C++ compiler")

GGUF_TYPES = {
    format: gguf.GGMLQuantizationType[{"int8": "Q8_0", "int4": "Q4_0"}.get(format, format)]
    for format in ("int8", "int4", "Q5_0", "Q4_K", "Q5_K", "Q6_K")
}
FORMATS = ["float32", "float16", "bfloat16", *GGUF_TYPES]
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
            patch.setattr(build, "library", lambda: kernel)
            assert cpu.instruction_set() == request.param
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def random_weight(outputs, inputs, format):
    if format.startswith("Q"):
        return Quantized(format, random_blocks(GGUF_TYPES[format], outputs, inputs))
    weight = torch.randn(outputs, inputs) / inputs**0.5
    return quantize(weight, format) if "int" in format else weight.to(getattr(torch, format))


def in_float64(weight):
    if isinstance(weight, Quantized):
        weight = torch.from_numpy(gguf.dequantize(weight.data.numpy(), GGUF_TYPES[weight.format]))
    return weight.double()


def rounded_to_int8(x):
    blocks = x.unflatten(-1, (-1, 32))
    peak = blocks.abs().amax(-1, keepdim=True)
    values = (blocks * (torch.tensor(127.0) / peak)).round().nan_to_num()
    return (values.double() * peak.double() / 127).flatten(-2)


@pytest.mark.parametrize("format", FORMATS)
def test_products_equal_float64_and_have_the_same_bits_in_any_batch(format):
    shapes = [(1, 1), (70, 37), (33, 1056)]
    if format in GGUF_TYPES:
        shapes = [(70, 256), (33, 768)] if "_K" in format else [(70, 32), (33, 1056)]
    for (outputs, inputs), biased in itertools.product(shapes, (False, True)):
        weight = random_weight(outputs, inputs, format)
        bias = torch.randn(outputs) if biased else None
        matrix = cpu.Matrix(weight, bias)
        x = torch.randn(inputs, 205).T
        x[3] = 0
        seen = rounded_to_int8(x) if format in GGUF_TYPES else x.double()
        expected = seen @ in_float64(weight).T + (bias if biased else 0)
        torch.set_num_threads(3)
        whole = matrix(x)
        torch.testing.assert_close(whole.double(), expected, atol=1e-5, rtol=1e-5)
        torch.set_num_threads(1)
        for tokens in range(1, 27):
            assert torch.equal(matrix(x[-tokens:]), whole[-tokens:])


@pytest.mark.parametrize("format", FORMATS)
def test_rows_come_back_exactly_from_a_copy_of_the_stated_size(format):
    weight = random_weight(64, 512, format)
    matrix = cpu.Matrix(weight)
    ids = torch.randperm(64).view(2, 32)
    assert torch.equal(matrix.rows(ids).double(), in_float64(weight)[ids])
    if isinstance(weight, Quantized):
        assert torch.equal(weight.dequantize().double(), in_float64(weight))
    assert matrix.nbytes == weight.data.nbytes
    for id in -1, 64:
        with pytest.raises(IndexError):
            matrix.rows(torch.tensor([id]))


@pytest.mark.parametrize("format", GGUF_TYPES)
def test_the_largest_integers_do_not_overflow_and_nan_is_not_lost(format):
    fills = torch.tensor([[0x00], [0x7F], [0x80], [0xFF]], dtype=torch.uint8)
    data = random_blocks(GGUF_TYPES[format], 4, 256, fills)
    weight = Quantized(format, data)
    x = torch.tensor([[127.0], [-127.0], [1.0]]).repeat(2, 256)
    x[2, 5] = torch.nan
    expected = x.double() @ in_float64(weight).T
    for tokens in 3, 6:
        product = cpu.Matrix(weight)(x[:tokens]).double()
        torch.testing.assert_close(product, expected[:tokens], atol=1e-3, rtol=1e-5, equal_nan=True)


def test_float16_extremes_are_widened_exactly():
    weight = torch.tensor([[-1.001, 3e-7, 65504.0, 0.0]]).half().T
    assert torch.equal(cpu.Matrix(weight)(torch.ones(1)), weight[:, 0].float())


def random_stack(format, heads, kv_heads, width, hidden):
    """Two layers. The second has norms of queries and keys, and a window."""
    weights = {}

    def named(weight):
        weights[str(len(weights))] = weight
        return str(len(weights) - 1)

    def matrix(outputs, inputs):
        return named(cpu.Matrix(random_weight(outputs, inputs, format)))

    def norm(size):
        return named(torch.rand(size) + 0.5)

    def layer(**more):
        qkv = [matrix(count * width, hidden) for count in (heads, kv_heads, kv_heads)]
        out = matrix(hidden, heads * width)
        attention = AttentionSpec(heads, kv_heads, width, rope, tuple(qkv), out, **more)
        gate, up = matrix(3 * hidden, hidden), matrix(3 * hidden, hidden)
        mlp = MlpSpec(3 * hidden, (gate, up), matrix(hidden, 3 * hidden))
        return LayerSpec(norm(hidden), norm(hidden), attention, mlp=mlp)

    rope = RopeSpec(tuple((100 ** -torch.linspace(0, 1, width // 2)).tolist()), 1.1)
    layers = layer(), layer(q_norm=norm(width), k_norm=norm(width), window=70)
    spec = DecoderSpec(hidden, 1e-5, layers, norm(hidden))
    return Stack(
        spec, SimpleNamespace(packed=lambda name, rows=None: weights[name], vector=weights.get)
    ), weights


def reference(spec, weights, x):
    """A causal forward of x [tokens, hidden] in float64."""
    head_dim, rope = spec.layers[0].attention.head_dim, spec.layers[0].attention.rope

    def linear(name, x):
        return x @ weights[name].rows(torch.arange(weights[name].outputs)).double().T

    def norm(x, name):
        if name is None:
            return x
        return x * (x.square().mean(-1, keepdim=True) + spec.norm_epsilon).rsqrt() * weights[name]

    def split(x):
        return x.view(len(x), -1, head_dim).transpose(0, 1)

    def rotate(x):
        angles = (torch.arange(x.shape[1])[:, None] * torch.tensor(rope.frequencies)).double()
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles) * rope.scale
        return torch.cat([turned.real, turned.imag], -1)

    x = x.double()
    distances = torch.arange(len(x))[:, None] - torch.arange(len(x))
    for layer in spec.layers:
        attention, mlp = layer.attention, layer.mlp
        normed = norm(x, layer.mixer_norm)
        q = rotate(norm(split(linear(attention.inputs[0], normed)), attention.q_norm))
        k = rotate(norm(split(linear(attention.inputs[1], normed)), attention.k_norm))
        v = split(linear(attention.inputs[2], normed))
        seen = (distances >= 0) & (distances < (attention.window or len(x)))
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        x = x + linear(attention.out, mixed.transpose(0, 1).flatten(1))
        normed = norm(x, layer.mlp_norm)
        gated = torch.nn.functional.silu(linear(mlp.gate_up[0], normed)) * linear(
            mlp.gate_up[1], normed
        )
        x = x + linear(mlp.down, gated)
    return norm(x, spec.final_norm)


def alone(stack, x, num_outputs=None):
    layout = AttentionLayout(HostBatch([KVSequence.alone(len(x))]), causal(1, len(x), CPU))
    return stack(x[None], layout, (), num_outputs)[0][0]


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
    stack, weights = random_stack(format, heads, kv_heads, width, hidden)
    x = torch.randn(150, hidden)
    expected = reference(stack.spec, weights, x)
    errors = (alone(stack, x) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.mean() < tolerance
    assert errors.max() < 4 * tolerance


@pytest.mark.parametrize(
    ("format", "heads", "kv_heads", "width"), [("bfloat16", 3, 1, 64), ("int8", 4, 4, 8)]
)
def test_a_tokens_bits_depend_on_no_tree_batch_block_or_thread(format, heads, kv_heads, width):
    stack, *_ = random_stack(format, heads, kv_heads, width, 32)
    texts = [torch.randn(length, 32) for length in (131, 35, 7)]
    depth = 6
    torch.set_num_threads(1)
    expected = torch.stack([alone(stack, text)[-depth:] for text in texts])
    assert torch.equal(alone(stack, texts[0], 2), expected[0, -2:])

    torch.set_num_threads(3)
    # Shuffled blocks, in which another request has left NaN, and one padded pass for all texts.
    cache = KVCache(36)
    for group, num_planes in stack.spec.kv_groups.items():
        cache.buffer(group, torch.empty(width), num_planes).fill_(torch.nan)
    tables = (torch.randperm(36) + 1).view(3, -1).tolist()
    batch = HostBatch([KVSequence(cache, array("i", table)) for table in tables])
    counts = [len(text) - depth for text in texts]
    x = torch.nn.utils.rnn.pad_sequence([text[:-depth] for text in texts], True, torch.nan)
    last, _ = stack(x, AttentionLayout(batch, causal(3, max(counts), CPU), counts), (), 1)
    assert torch.equal(last[:, 0], torch.stack([alone(stack, text)[-depth - 1] for text in texts]))
    batch.advance(counts)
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
    output, _ = stack(nodes, AttentionLayout(batch, mask))
    for row, path in enumerate(paths):
        assert torch.equal(output[row, path], expected[row])

    torch.set_num_threads(2)
    batch.commit([path[:3] for path in paths])
    for step in range(3, depth):
        x = torch.stack([text[step - depth] for text in texts])[:, None]
        output, _ = stack(x, AttentionLayout(batch, causal(len(texts), 1, CPU)))
        assert torch.equal(output[:, 0], expected[:, step])
        batch.advance([1] * len(texts))
