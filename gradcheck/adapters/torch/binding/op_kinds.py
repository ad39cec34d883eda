"""What gradcheck knows of particular ops. An op that is not listed is simply run."""

from __future__ import annotations

import functools
from typing import Any

import torch

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.tensors import tensors_in
from gradcheck.program.program import Trait

UNWRITTEN = frozenset(
    ["empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"]
)
# With the position of the number that they are filled with.
FILLED = {"full": 1, "full_like": 1, "new_full": 2, "scalar_tensor": 0}
# Their results depend on shapes alone.
READ_NO_VALUES = UNWRITTEN | frozenset([
    *FILLED, "zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "rand_like",
    "randn_like", "randint_like", "_efficientzerotensor", "_new_zeros_with_same_feature_meta",
])  # fmt: skip
# They write over their first argument, and do not read it.
OVERWRITE = frozenset([
    "zero_", "fill_", "bernoulli_", "uniform_", "normal_", "random_", "exponential_", "cauchy_",
    "geometric_", "log_normal_", "copy_",
])  # fmt: skip
# Their result is their first argument, under another name.
ALIASES = frozenset(["detach", "alias", "lift_fresh", "_make_dual", "_fw_primal"])
# They go by where the entries lie in memory.
BY_ADDRESS = frozenset(["as_strided", "set_", "resize_", "resize_as_"])
RESHAPES = frozenset(["view", "_unsafe_view", "_reshape_alias"])
# In training they update their statistics, and their schemas do not say so.
_NORMALISE = frozenset(["native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"])
_COPIES = frozenset(["clone", "copy", "contiguous"])
_REARRANGING = RESHAPES | frozenset([
    "t", "transpose", "permute", "expand", "squeeze", "unsqueeze", "select", "slice", "split",
    "split_with_sizes", "unsafe_split", "unbind",
])  # fmt: skip
# They only move or choose values, and so round nothing.
_EXACT = _REARRANGING | frozenset([
    "clone", "cat", "stack", "flip", "neg", "relu", "threshold_backward", "select_backward",
    "slice_backward", "embedding", "index_select", "index", "gather", "where", "amax", "amin",
    "repeat", "tril", "triu", "diagonal", "roll", "masked_fill", "masked_select", "sort", "topk",
])  # fmt: skip
_ROUNDING = ("floor", "ceil", "round", "trunc", "frac", "fmod", "remainder", "fake_quantize")
_JUMPING = (
    "sign", "sgn", "angle", "atan2", "grid_sampler", "heaviside", "copysign", "hard", "threshold",
)  # fmt: skip
_CHOOSING = frozenset(["sign", "sgn", "gt", "ge", "lt", "le", "argmax", "argmin", "heaviside"])
_CONTRACTING = ("mm", "mv", "dot", "convolution", "attention", "rnn", "linear")
_SUMMING = (
    *_CONTRACTING, "sum", "mean", "pool", "softmax", "index_", "scatter", "embedding", "pad",
    "grid_sampler",
)  # fmt: skip


def is_foreign(op: Any) -> bool:
    return op.namespace not in ("aten", "prims")


def copies_onto_itself(op: Any, args: Any) -> bool:
    """Triton's interpreter does that with all the bytes of each argument, after a kernel."""
    if op is not torch.ops.aten.copy_.default or args[0].dtype != torch.uint8:
        return False
    target, source = args[:2]
    is_alike = isinstance(source, torch.Tensor) and source.dtype == torch.uint8
    return is_alike and all(map(private.has_memory, args[:2])) and target.is_set_to(source)


def written_by(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """The tensors whose entries an op writes."""
    signature = private.signature_of(op)
    if signature.name in _NORMALISE and args[5]:
        return tensors_in(args[3:5])
    if not signature.written or torch.Tag.inplace_view in op.tags or copies_onto_itself(op, args):
        return []
    given = {**dict(zip(signature.arguments, args, strict=False)), **kwargs}
    return tensors_in([value for name, value in given.items() if name in signature.written])


def reads_padding_row(op: Any, args: Any) -> bool:
    """Whether an embedding looks up the row that is defined to get no gradient."""
    if op is not torch.ops.aten.embedding.default or len(args) < 3:
        return False
    _, indices, padding = args[:3]
    return bool((indices == padding).any())


@functools.cache
def may_go_by_strides(op: Any) -> bool:
    """Those that work entry by entry, or only move entries, surely do not."""
    is_plain = torch.Tag.pointwise in op.tags or private.signature_of(op).is_view
    return not (is_plain or traits(op) & (Trait.EXACT | Trait.CASTS).value)


@functools.cache
def traits(op: Any) -> int:
    name = private.signature_of(op).name.removesuffix("_")
    tests = {
        Trait.EXACT: name in _EXACT,
        Trait.SUMS: any(word in name for word in _SUMMING),
        Trait.ROUNDS: name.lstrip("_").startswith(_ROUNDING)
        or op is torch.ops.aten.div.Tensor_mode,
        Trait.JUMPS: name.startswith(_JUMPING) or "backward" in name,
        Trait.CHOOSES: name in _CHOOSING,
        Trait.CASTS: name in ("_to_copy", "copy"),
        Trait.COPIES: name in _COPIES,
        Trait.REARRANGES: name in _REARRANGING,
        Trait.ADDS: name == "add",
        Trait.CONTRACTS: any(word in name for word in _CONTRACTING),
    }
    own = sum(trait.value for trait, holds in tests.items() if holds)
    return (Trait.FOREIGN | Trait.OPAQUE).value if is_foreign(op) else own
