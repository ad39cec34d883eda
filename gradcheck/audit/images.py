"""Resizing, cropping, colour and image metrics."""

from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck import array
from gradcheck.audit.declare import IMAGE, SINGLE, VOLUME, register_op, register_ops

raw = tf.raw_ops

image = tf.image
RGB, GREY = array((1, 2, 3), low=0, high=1), array((1, 4, 4, 1), low=0, high=1)
RAMP = np.arange(9, dtype=np.float32).reshape(1, 3, 3, 1) ** 2 / 16
WARP: dict[str, Any] = {"output_shape": (3, 4), "interpolation": "BILINEAR"}
SHIFT, SHEAR = [[1, 0, 1, 0, 1, 0, 0, 0]], [[0.9, 0.2, 0.1, -0.1, 1.2, 0, 0, 0]]

for method in ("bilinear", "nearest", "bicubic", "area", "lanczos3", "gaussian"):
    register_op(f"resize_{method}", lambda x, method=method: image.resize(x, (4, 3), method), IMAGE, dtypes=SINGLE)
register_op("crop_and_resize", lambda x: image.crop_and_resize(x, [[0.1, 0.2, 0.8, 0.9]], [0], (2, 2)), IMAGE)
for method in ("bilinear", "nearest"):
    register_op(
        f"crop_boxes_{method}",
        lambda box, method=method: image.crop_and_resize(RAMP, box[None], [0], (2, 2), method),
        array(4, low=0, high=1),
        dtypes=SINGLE,
    )
register_op("projective_shift", lambda x: raw.ImageProjectiveTransformV2(images=x, transforms=SHIFT, **WARP), IMAGE)
register_op("projective_shear", lambda x: raw.ImageProjectiveTransformV3(images=x, transforms=SHEAR, fill_value=0, **WARP), IMAGE)
register_op("extract_patches", lambda x: image.extract_patches(x, [1, 2, 2, 1], [1, 1, 2, 1], [1] * 4, "SAME"), IMAGE)
register_op("extract_volume_patches", lambda x: tf.extract_volume_patches(x, [1, 2, 2, 1, 1], [1] * 5, "VALID"), VOLUME)
register_op("adjust_contrast", lambda x: image.adjust_contrast(x, 1.5), RGB, dtypes=SINGLE)
register_op("adjust_gamma", lambda x: image.adjust_gamma(x, 2.2), RGB)
register_ops(image, "rgb_to_hsv rgb_to_yuv rgb_to_grayscale total_variation", RGB)
register_op("per_image_standardization", image.per_image_standardization, array((2, 2, 1)))
register_op("sobel_edges", image.sobel_edges, IMAGE)
register_op("psnr", lambda a, b: image.psnr(a, b, 1), RGB, RGB, dtypes=SINGLE)
register_op("ssim", lambda x: image.ssim(x, x[:, ::-1], 1, filter_size=2), GREY, dtypes=SINGLE, examples=6)
register_op(
    "ssim_multiscale", lambda x: image.ssim_multiscale(x, 1 - x, 1, (0.4, 0.6), filter_size=2), GREY, dtypes=SINGLE, examples=0
)
