"""Every built-in Keras layer that has a gradient, in each mode that it has."""

import functools
import inspect
from typing import Any

import keras
import numpy as np

from gradcheck import array, indices
from gradcheck.audit.declare import IMAGE, MATRIX, register_op
from gradcheck.settings import QUICK_CONTEXTS_OF

layers = keras.layers
SEQUENCE, PICTURE, VOLUME = array((2, 3, 2)), array((2, 4, 4, 3), low=0.1, high=0.9), array((1, 2, 3, 2, 1))
BY_RANK = {1: SEQUENCE, 2: IMAGE, 3: VOLUME}
MASK = np.array([[True, True, False], [True, False, False]])
UNIT_RANGE: dict[str, Any] = {"value_range": (0, 1)}
COVERED: set[str] = set()
NOT_COVERED = {
    "it has no arithmetic of its own": "Layer InputLayer Wrapper",
    "its input or output is discrete": """CategoryEncoding Discretization HashedCrossing Hashing IntegerLookup StringLookup
        TextVectorization MaxNumBoundingBoxes Equalization ContrastLimitedAdaptiveHistogramEqualization RandomPosterization""",
    "it chains other image layers, some of them discrete": "AugMix RandAugment",
    "its gradient is a straight-through one on purpose": "TernaryDense",
    "it wraps a model from elsewhere": "TFSMLayer FlaxLayer JaxLayer TorchModuleWrapper",
}


def layer(
    names: str, spec: Any, *args: Any, masked: bool = False, examples: int = 0, contexts: Any = None, **config: Any
) -> None:
    """`args` that are functions are called with the dtype, to make inner layers."""
    for name in (name for name in names.split() if hasattr(layers, name)):  # some are newer
        COVERED.add(name)
        kind, inputs = getattr(layers, name), spec if isinstance(spec, tuple) else (spec,)
        calls: dict[str, dict[str, Any]] = {"": {}}
        training = inspect.signature(kind.call).parameters.get("training")
        if training:
            calls = {"": {"training": False}, "_training": {"training": True}}
        calls |= {"_masked": {"mask": MASK}} if masked else {}
        for suffix, kwargs in calls.items():
            factory = functools.partial(_make, kind, args, config)
            register_op(
                f"keras_{name}{suffix}", factory, *inputs, kwargs=kwargs, dtypes="float32", examples=examples, contexts=contexts
            )


def _make(kind: Any, args: Any, config: Any, dtype: str) -> Any:
    return kind(*(arg(dtype) if inspect.isfunction(arg) else arg for arg in args), dtype=dtype, **config)


def dense(dtype: str) -> Any:
    return layers.Dense(2, "tanh", dtype=dtype)


layer("Dense", MATRIX, 2, "tanh", examples=6)
layer("EinsumDense", SEQUENCE, "abc,cd->abd", (3, 2))
layer("Embedding ReversibleEmbedding", indices("k", below=3), 3, 2, examples=6)
layer("Activation", MATRIX, "gelu")
layer("ELU LeakyReLU PReLU ReLU UnitNormalization", MATRIX, examples=6)
layer("Identity Flatten Masking", SEQUENCE)
layer("Softmax", array((2, 3)), masked=True)
layer("Lambda", MATRIX, lambda _: keras.ops.sin)
layer("ActivityRegularization", MATRIX, 0.1, 0.1)
layer("Add Average Concatenate Maximum Minimum Multiply Subtract", [SEQUENCE, SEQUENCE])
layer("Dot", [SEQUENCE, SEQUENCE], 1, normalize=True)
layer("Permute", SEQUENCE, (2, 1))
layer("RepeatVector", MATRIX, 2)
layer("Reshape", SEQUENCE, (6,))
for rank, spec in BY_RANK.items():
    layer(f"Conv{rank}D Conv{rank}DTranspose", spec, 2, 2)
    layer(
        f"MaxPooling{rank}D AveragePooling{rank}D UpSampling{rank}D AdaptiveAveragePooling{rank}D AdaptiveMaxPooling{rank}D",
        spec,
        (2,) * rank if rank > 1 else 2,
    )
    layer(f"GlobalMaxPooling{rank}D ZeroPadding{rank}D", spec)
    layer(f"GlobalAveragePooling{rank}D", spec, masked=rank == 1)
    layer(f"Cropping{rank}D", spec, ((0, 1),) * rank if rank > 1 else (0, 1))
    layer(f"SpatialDropout{rank}D", spec, 0.25)
    layer(f"ConvLSTM{rank}D", array((2, 3, *[2] * rank, 1)), 1, 1, masked=True)
    if rank < 3:
        layer(f"DepthwiseConv{rank}D", spec, 2)
        layer(f"SeparableConv{rank}D", spec, 2, 2)

layer("BatchNormalization", SEQUENCE, masked=True, examples=6)
layer("LayerNormalization RMSNormalization", array((2, 4)), examples=6)
layer("GroupNormalization", SEQUENCE, 2, examples=6)
layer("SpectralNormalization", MATRIX, dense)
layer("Normalization", MATRIX, mean=1.0, variance=2.0, axis=None)
layer("Dropout AlphaDropout GaussianDropout GaussianNoise", array(8), 0.25)

layer("Attention AdditiveAttention", [SEQUENCE, SEQUENCE], use_scale=True, dropout=0.25)
layer("MultiHeadAttention", (SEQUENCE, SEQUENCE), 1, 2, dropout=0.25)
layer("GroupedQueryAttention", (SEQUENCE, SEQUENCE), 2, 2, 1, dropout=0.25)
layer("SimpleRNN GRU LSTM", SEQUENCE, 1, masked=True, dropout=0.25, recurrent_dropout=0.25)
layer("SimpleRNNCell GRUCell", (array((2, 2)), [array((2, 1))]), 1)
layer("LSTMCell", (array((2, 2)), [array((2, 1))] * 2), 1)
layer("RNN", SEQUENCE, lambda dtype: layers.StackedRNNCells([layers.GRUCell(1, dtype=dtype)], dtype=dtype))
COVERED.add("StackedRNNCells")
layer("Bidirectional", SEQUENCE, lambda dtype: layers.SimpleRNN(1, dtype=dtype), masked=True)
layer("TimeDistributed", SEQUENCE, dense, masked=True)

layer("Rescaling", MATRIX, 0.5, 1.0)
layer("CenterCrop RandomCrop Resizing", PICTURE, 3, 3)
layer("RandomFlip MixUp CutMix Mosaic RandomGrayscale", PICTURE)
layer("RandomRotation RandomZoom RandomShear", IMAGE, 0.3)
layer("RandomPerspective", IMAGE, (1.0, 1.0), 0.3)
layer("RandomTranslation", IMAGE, 0.2, 0.2)
layer(
    "RandomBrightness RandomContrast RandomHue RandomSaturation RandomSharpness RandomColorDegeneration",
    PICTURE,
    0.2,
    **UNIT_RANGE,
)
layer("AutoContrast RandomErasing RandomGaussianBlur RandomInvert Solarization", PICTURE, **UNIT_RANGE)
# Under an unknown batch size its values are wrong already: see docs/tensorflow-faults.md.
layer(
    "RandomElasticTransform",
    PICTURE,
    contexts=[c for c in QUICK_CONTEXTS_OF["tensorflow"] if c != "dynamic_shapes"],
    **UNIT_RANGE,
)
layer("RandomColorJitter", PICTURE, brightness_factor=0.1, contrast_factor=0.1, **UNIT_RANGE)
layer("MelSpectrogram", array((1, 32)), 16, 8, num_mel_bins=2)
layer("STFTSpectrogram", array((1, 16, 1)), "log", 8, 4, window=np.hanning(8))  # a named window needs SciPy
register_op("keras_Pipeline", layers.Pipeline([layers.Rescaling(0.5)]), MATRIX, dtypes="float32", examples=0)
COVERED.add("Pipeline")
