"""What gradcheck knows of particular ops. An op that is not listed is simply run."""

from __future__ import annotations

import tensorflow as tf

# Their results depend on shapes alone.
READ_NO_VALUES = frozenset(
    ["Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "VariableShape"]
)
# They hand a value on, and no gradient back.
STOP_GRADIENTS = frozenset({"StopGradient", "PreventGradient"})
# Linear on each side of a kink, or nearly so.
KINKED = frozenset([
    "Relu", "Relu6", "LeakyRelu", "Selu", "Abs", "Maximum", "Minimum", "ClipByValue", "Max", "Min",
    "TopKV2", "NthElement", "MaxPool", "MaxPoolV2", "MaxPool3D", "MaxPoolWithArgmax", "SegmentMax",
    "SegmentMin", "SegmentMaxV2", "SegmentMinV2", "UnsortedSegmentMax", "UnsortedSegmentMin",
    "TensorScatterMax", "TensorScatterMin", "Dilation2D",
])  # fmt: skip
SORT = "TopKV2"
STAIRCASES = frozenset({"Floor", "Ceil", "Round", "Rint", "Sign", "FloorDiv", "TruncateDiv"})
# They only move or choose values, and so round nothing.
EXACT = (KINKED - {"LeakyRelu", "Selu", "Dilation2D"}) | STOP_GRADIENTS | frozenset([
    "Identity", "IdentityN", "ReadVariableOp", "Reshape", "Transpose", "ExpandDims", "Squeeze",
    "StridedSlice", "Slice", "Pack", "Unpack", "ConcatV2", "Split", "SplitV", "GatherV2",
    "GatherNd", "Tile", "BroadcastTo", "Neg", "Pad", "PadV2", "ReverseV2", "Select", "SelectV2",
    "Fill", "EnsureShape", "ZerosLike", "OnesLike", "_EagerConst",
])  # fmt: skip
# Each entry of the result follows from the same entry of each input, after broadcasting.
ENTRYWISE = frozenset([
    "Abs", "Acos", "Acosh", "Add", "AddN", "AddV2", "Asin", "Asinh", "Atan", "Atan2", "Atanh",
    "Cast", "Ceil", "Complex", "ComplexAbs", "Conj", "Cos", "Cosh", "Digamma", "DivNoNan", "Elu",
    "Equal", "Erf", "Erfc", "Exp", "Expm1", "Floor", "Greater", "GreaterEqual", "Imag", "IsFinite",
    "LeakyRelu", "Less", "LessEqual", "Lgamma", "Log", "Log1p", "LogicalAnd", "LogicalNot",
    "LogicalOr", "Maximum", "Minimum", "Mul", "MulNoNan", "Neg", "NotEqual", "Pow", "Real",
    "RealDiv", "Reciprocal", "ReciprocalGrad", "Relu", "Relu6", "ReluGrad", "Rsqrt", "RsqrtGrad",
    "SelectV2", "Selu", "Sigmoid", "SigmoidGrad", "Sign", "Sin", "Sinh", "Softplus", "Softsign",
    "Sqrt", "SqrtGrad", "Square", "SquaredDifference", "Sub", "Tan", "Tanh", "TanhGrad",
])  # fmt: skip
# They keep every entry, in its order.
RESHAPES = STOP_GRADIENTS | {"Identity", "Reshape", "ExpandDims", "Squeeze"}
# They work along the last axis, or along those that their second input lists.
ALONG_AXES = frozenset(
    ["Softmax", "LogSoftmax", "Sum", "Mean", "Prod", "Max", "Min", "Cumsum", "Cumprod"]
)
STACKABLE = ENTRYWISE | RESHAPES | ALONG_AXES
# They draw from a global stream, and the result has no slope in any input, shuffled floats aside.
GLOBAL_DRAWS = frozenset([
    "RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal", "Multinomial",
    "RandomPoissonV2", "RandomShuffle", "UniformCandidateSampler", "LogUniformCandidateSampler",
    "FixedUnigramCandidateSampler",
])  # fmt: skip
# The same, from a seed that they are given.
SEEDED_DRAWS = frozenset(
    f"Stateless{name}V2"
    for name in ("RandomUniform", "RandomUniformInt", "RandomNormal", "TruncatedNormal")
)
_ROUNDING = ("Floor", "Ceil", "Round", "Rint", "Mod", "Truncate", "FakeQuant", "Quantize")
_STEPPING = (
    "Sign", "CropAndResize", "ImageProjective", "Angle", "Atan2", "ReluGrad", "Relu6Grad",
    "LeakyReluGrad", "SeluGrad", "MaxPoolGrad", "MaxPool3DGrad", "Dilation2DBackprop",
)  # fmt: skip
_SUMMING = (
    "Sum", "Mean", "Prod", "MatMul", "Conv", "BiasAddGrad", "Einsum", "Cum", "AddN", "Pool",
    "Scatter", "Softmax", "L2Loss", "EuclideanNorm", "Resize", "LRN",
)  # fmt: skip


def is_built_in(op_type: str) -> bool:
    return hasattr(tf.raw_ops, op_type)


def is_random(op_type: str) -> bool:
    words = ("Random", "Rng", "TruncatedNormal", "Multinomial", "CandidateSampler")
    return any(word in op_type for word in words)


def rounds(op_type: str) -> bool:
    """Whether it makes a whole staircase on purpose."""
    return op_type.startswith(_ROUNDING)


def sums(op_type: str) -> bool:
    return any(word in op_type for word in _SUMMING)


def applies_weights(op_type: str) -> bool:
    return any(word in op_type for word in ("MatMul", "Conv", "Einsum"))


def may_jump(op_type: str) -> bool:
    return op_type.startswith(_STEPPING)
