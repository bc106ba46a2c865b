"""The structs and entry points of cpu.cpp, for ctypes.

Fields stand in the order of the headers'.
"""

from ctypes import CDLL, POINTER, Structure, c_bool, c_char_p, c_double, c_int64, c_void_p


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "data bias"),
        *_fields(c_int64, "outputs inputs storage"),
    )


class Rope(Structure):
    _fields_ = (("frequencies", c_void_p), ("pairs", c_int64), ("scale", c_double))


class Attention(Structure):
    _fields_ = (
        *_fields(c_void_p, "q_norm k_norm v_norm"),
        *_fields(c_int64, "heads kv_heads head_dim rope group plane has_kv"),
        *_fields(c_int64, "window causal gated keys_as_values"),
        ("scale", c_double),
    )


class Convolution(Structure):
    _fields_ = (*_fields(c_void_p, "weights bias"), *_fields(c_int64, "channels size state record"))


class DeltaNet(Structure):
    _fields_ = (
        *_fields(c_void_p, "rates dt_bias norm"),
        *_fields(c_int64, "key_heads value_heads key_dim value_dim state record"),
    )


class Mlp(Structure):
    _fields_ = (*_fields(Matrix, "gate up down"), ("activation", c_int64))


class Experts(Structure):
    _fields_ = (
        ("each", POINTER(Mlp)),
        ("routers", Matrix * 2),
        *_fields(c_void_p, "router_norm norm scales routed_norm dense_norm"),
        *_fields(c_int64, "num_routers top_k normalize"),
    )


class LayerInput(Structure):
    _fields_ = (*_fields(Matrix, "gate out"), ("norm", c_void_p), ("activation", c_int64))


class BlockConv(Structure):
    _fields_ = (("projection", Matrix), ("base", c_void_p), *_fields(c_int64, "size group_size"))


class Sublayer(Structure):
    _fields_ = (*_fields(c_void_p, "norm post_norm"), ("conv", POINTER(BlockConv)))


class Layer(Structure):
    _fields_ = (
        *_fields(Sublayer, "around_mixer around_mlp"),
        ("inputs", Matrix * 4),
        ("out", Matrix),
        ("attention", Attention),
        ("conv", Convolution),
        ("delta_net", DeltaNet),
        ("mlp", POINTER(Mlp)),
        ("experts", POINTER(Experts)),
        ("layer_input", POINTER(LayerInput)),
        *_fields(c_void_p, "scalar embeds_norm"),
        *_fields(c_int64, "norm_before_residual mixer num_inputs input_width"),
    )


class Stack(Structure):
    _fields_ = (
        ("layers", POINTER(Layer)),
        ("ropes", POINTER(Rope)),
        ("final_norm", c_void_p),
        ("layer_projection", POINTER(Matrix)),
        ("layer_norm", c_void_p),
        *_fields(c_int64, "num_layers num_ropes hidden record_size"),
        ("epsilon", c_double),
    )


class KVGroup(Structure):
    _fields_ = (*_fields(c_void_p, "cache tables"), *_fields(c_int64, "table_width block_stride"))


class Recurrence(Structure):
    _fields_ = (*_fields(c_void_p, "state records path"), ("path_length", c_int64))


class Pass(Structure):
    _fields_ = (
        ("groups", POINTER(KVGroup)),
        ("recurrences", POINTER(Recurrence)),
        *_fields(c_void_p, "starts counts mask positions x input_embeds layer_embeds"),
        *_fields(c_void_p, "frequency_positions ahead taps states output"),
        *_fields(c_int64, "rows num_new scratch num_taps num_outputs is_prefill is_context"),
        ("ahead_without_window", c_int64),
    )


def declare(library: CDLL) -> None:
    """Gives the entry points their types."""
    matrix = POINTER(Matrix)
    signatures = {
        "instruction_set": (c_char_p, []),
        "use_runtime": (None, [c_void_p, c_void_p, c_void_p]),
        "pack": (None, [matrix, c_void_p, c_int64]),
        "round_blocks": (None, [c_int64, c_void_p, c_int64, c_void_p, c_void_p]),
        "dequantize": (None, [c_int64, c_void_p, c_int64, c_int64, c_void_p, c_int64]),
        "unpack_rows": (c_bool, [matrix, c_void_p, c_int64, c_void_p, c_int64]),
        "linear": (
            c_bool,
            [matrix, c_void_p, c_int64, c_double, c_void_p, c_int64, c_void_p, c_int64],
        ),
        "forward": (c_bool, [POINTER(Stack), POINTER(Pass), c_int64]),
    }
    for name, (result, arguments) in signatures.items():
        function = getattr(library, name)
        function.restype = result
        function.argtypes = arguments
