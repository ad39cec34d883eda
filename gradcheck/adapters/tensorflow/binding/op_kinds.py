"""What gradcheck knows of particular ops. An op that is not listed is simply run."""

from __future__ import annotations

import functools

import tensorflow as tf

from gradcheck.adapters.tensorflow import private
from gradcheck.program.program import Trait

# Their results depend on shapes alone.
READ_NO_VALUES = frozenset(
    ["Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "VariableShape"]
)
CHECKPOINTS = ("inner",)  # the custom gradient of `tf.recompute_grad`, which `keras.remat` calls
# They hand a value on, and no gradient back.
STOP_GRADIENTS = frozenset({"StopGradient", "PreventGradient"})
# A CPU runs some layouts and groupings of these only under XLA.
WINDOWED = ("Conv", "DepthwiseConv", "MaxPool", "AvgPool")
IN_PYTHON = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
_REARRANGING = frozenset([
    "Identity", "Reshape", "Transpose", "ExpandDims", "Squeeze", "StridedSlice", "Slice", "Unpack",
    "Split", "SplitV", "BroadcastTo", "EnsureShape",
])  # fmt: skip
# They only move or choose values, and so round nothing.
_EXACT = STOP_GRADIENTS | _REARRANGING | frozenset([
    "Relu", "Relu6", "Abs", "Maximum", "Minimum", "Max", "Min", "ReluGrad", "StridedSliceGrad",
    "IdentityN", "Pack", "ConcatV2", "GatherV2", "GatherNd", "Tile", "Neg", "Pad", "PadV2",
    "ReverseV2", "Select", "SelectV2", "Fill", "ZerosLike", "OnesLike", "_EagerConst",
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
_JUMPING = (
    "Sign", "CropAndResize", "ImageProjective", "Angle", "Atan2", "ReluGrad", "Relu6Grad",
    "LeakyReluGrad", "SeluGrad", "MaxPoolGrad", "MaxPool3DGrad", "Dilation2DBackprop",
)  # fmt: skip
_SUMMING = (
    "Sum", "Mean", "Prod", "MatMul", "Conv", "BiasAddGrad", "Einsum", "Cum", "AddN", "Pool",
    "Scatter", "Softmax", "L2Loss", "EuclideanNorm", "Resize", "LRN",
)  # fmt: skip


_ESCAPING = ("Inplace", "Bitcast", "AsString", "Serialize", "StringFormat")


def is_random(op_type: str) -> bool:
    words = ("Random", "Rng", "TruncatedNormal", "Multinomial", "CandidateSampler")
    return any(word in op_type for word in words)


@functools.cache
def traits(op_type: str) -> int:
    # cuDNN's recurrent ops are stateful for the sake of their dropout alone.
    stateful = private.is_stateful(op_type) and not op_type.startswith("CudnnRNN")
    tests = {
        Trait.EXACT: op_type in _EXACT,
        Trait.SUMS: any(word in op_type for word in _SUMMING),
        Trait.STOPS: op_type in STOP_GRADIENTS,
        Trait.ROUNDS: op_type.startswith(_ROUNDING),
        Trait.JUMPS: op_type.startswith(_JUMPING),
        Trait.CHOOSES: op_type.startswith(("Sign", "Greater", "Less", "ArgM", "OneHot")),
        Trait.CASTS: op_type == "Cast",
        Trait.REARRANGES: op_type in _REARRANGING,
        Trait.ADDS: op_type in ("Add", "AddV2"),
        Trait.CONTRACTS: any(word in op_type for word in ("MatMul", "Conv", "Einsum")),
        Trait.FOREIGN: op_type in IN_PYTHON
        or not (op_type in _EXACT or hasattr(tf.raw_ops, op_type)),
        Trait.OPAQUE: stateful or op_type in IN_PYTHON,
        Trait.ESCAPES: op_type.startswith(_ESCAPING),
        Trait.SCRATCH: op_type == "FusedBatchNormV3",
    }
    return sum(trait.value for trait, holds in tests.items() if holds)
