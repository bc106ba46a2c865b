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


class Layer(Structure):
    _fields_ = (
        *_fields(Matrix, "q k v out gate up down"),
        *_fields(c_void_p, "mlp_norm attention_norm embeds_norm q_norm k_norm"),
        *_fields(c_int64, "norm_before_residual window causal"),
    )


class Stack(Structure):
    _fields_ = (
        ("layers", POINTER(Layer)),
        *_fields(c_void_p, "final_norm frequencies"),
        *_fields(c_int64, "num_layers hidden heads kv_heads head_dim"),
        *_fields(c_double, "epsilon rotary_scale"),
    )


class Pass(Structure):
    _fields_ = (
        *_fields(c_void_p, "cache tables starts counts mask positions x input_embeds"),
        *_fields(c_void_p, "taps states output"),
        *_fields(c_int64, "table_width rows num_new scratch num_taps num_outputs is_context"),
    )


def declare(library: CDLL) -> None:
    """Gives the entry points their types."""
    matrix = POINTER(Matrix)
    signatures = {
        "instruction_set": (c_char_p, []),
        "use_runtime": (None, [c_void_p, c_void_p, c_void_p]),
        "pack": (None, [matrix, c_void_p, c_void_p, c_int64]),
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
