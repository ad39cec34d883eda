"""What gradcheck knows of particular primitives. One that is not listed is simply run."""

from __future__ import annotations

import functools

from gradcheck.program.program import Trait

_FOREIGN = ("pure_callback", "io_callback", "ffi_call")
_REARRANGING = frozenset(
    [
        "stop_gradient",
        "broadcast_in_dim",
        "reshape",
        "slice",
        "transpose",
        "squeeze",
        "unstack",
        "split",
    ]
)
# They only move or choose values, and so round nothing.
_EXACT = _REARRANGING | frozenset([
    "copy", "rev", "concatenate", "stack", "neg", "max", "min", "reduce_max", "reduce_min",
    "select_n", "pad", "dynamic_slice", "dynamic_update_slice", "gather",
])  # fmt: skip
_ROUNDING = ("floor", "ceil", "round", "rem", "reduce_precision")
_CONTRACTING = ("dot_general", "conv_general_dilated")
_SUMMING = (*_CONTRACTING, "reduce_sum", "reduce_prod", "reduce_window_sum", "cum", "scatter-")


@functools.cache
def traits(name: str) -> int:
    tests = {
        Trait.EXACT: name in _EXACT,
        Trait.SUMS: name.startswith(_SUMMING),
        Trait.ROUNDS: name in _ROUNDING,
        Trait.JUMPS: name.startswith(("sign", "atan2", "select_and_")),
        Trait.CHOOSES: name in ("sign", "gt", "ge", "lt", "le", "argmax", "argmin"),
        Trait.CASTS: name == "convert_element_type",
        Trait.COPIES: name == "copy",
        Trait.REARRANGES: name in _REARRANGING,
        Trait.ADDS: name in ("add", "add_any"),
        Trait.CONTRACTS: name in _CONTRACTING,
        Trait.FOREIGN | Trait.OPAQUE: name in _FOREIGN,
        Trait.ESCAPES: name == "bitcast_convert_type",
    }
    return sum(trait.value for trait, holds in tests.items() if holds)
