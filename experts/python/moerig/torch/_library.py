"""moerig.h for ctypes: the structs and calls that the layer needs. The header says what they mean."""

import ctypes
import functools
from ctypes import c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from moerig._native import library_path

BAD_INPUT = 2
WORDS = {"timeout_seconds": "timeout", "set replace": "give force=True", "transport mpi": "a gloo group"}


def _fields(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in runs for name in names.split()]


class Sized(ctypes.Structure):
    """A struct that begins with its own size."""

    _fields_ = _fields((c_size_t, "size"))

    def __init__(self, **fields: object) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)


class Message(ctypes.Structure):
    _fields_ = _fields((c_int32, "rank is_send"), (c_void_p, "data"), (c_size_t, "bytes"))


class Delivery(ctypes.Structure):
    _fields_ = _fields(
        (c_void_p, "owner"),
        (ctypes.POINTER(Message), "messages"),
        (c_int32, "count topic"),
        (c_double, "seconds"),
        (c_int64, "moved"),
    )


Move = ctypes.CFUNCTYPE(None, ctypes.POINTER(Delivery))


class Ranks(Sized):
    _fields_ = _fields((c_int32, "rank ranks"), (Move, "move"), (c_void_p, "owner"), (c_char_p, "name"))


class ContextOptions(Sized):
    _fields_ = _fields((c_char_p, "device transport"), (c_double, "timeout_seconds"))


class LayerOptions(Sized):
    _fields_ = _fields(
        (c_int32, "width expert_width experts max_tokens top_k shared_experts"),
        (c_char_p, "router"),
        (c_double, "capacity_factor bias_rate"),
        (c_uint64, "seed"),
        (c_int64, "sequence_length"),
        (c_int32, "raw_weights inference_only"),
        (c_int64, "borrows"),
    )


class Loan(Sized):
    _fields_ = _fields(
        (c_int64, "max_tokens"),
        (c_size_t, "saved_bytes plan_bytes scratch_bytes"),
        (c_void_p, "saved plan scratch router up down"),
    )


class Forward(Sized):
    _fields_ = _fields(
        (c_int64, "tokens"),
        (c_void_p, "x y ids stream"),
        (c_int32, "training same_weights"),
        (ctypes.POINTER(Loan), "loan"),
        (c_void_p, "experts weights totals"),
        (c_int32, "own_gate untraced"),
    )


class Backward(Sized):
    _fields_ = _fields(
        (c_void_p, "y_gradient x_gradient stream"),
        (c_double, "balance_loss z_loss"),
        (c_int64, "accumulate"),
        (c_void_p, "weights_gradient probabilities_gradient"),
        (ctypes.POINTER(Loan), "loan"),
        (c_void_p, "x router_gradient up_gradient down_gradient"),
        (c_int64, "real_gradients"),
    )


class TraceOptions(Sized):
    _fields_ = _fields((c_char_p, "path"), (c_int64, "steps step_tokens replace"))


class Step(Sized):
    _fields_ = _fields((c_double, "loss learning_rate gradient_norm"))


@functools.cache
def library() -> ctypes.CDLL:
    """Every argument of its calls that we use is a pointer, which ctypes passes as it is."""
    loaded = ctypes.CDLL(str(library_path()))
    loaded.moerig_error.restype = c_char_p
    return loaded


def error_for(status: int) -> Exception:
    message = library().moerig_error().decode(errors="replace")
    for in_c, in_python in WORDS.items():
        message = message.replace(in_c, in_python)
    return ValueError(message) if status == BAD_INPUT else RuntimeError(message)
