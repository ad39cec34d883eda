"""Faults in forward mode, which `--forward` finds.

TensorFlow gets a tangent by differentiating the backward pass, so these echo second-order faults.
"""

import functools

import numpy as np

from gradcheck.audit.faults.record import fault

everywhere = functools.partial(fault, check=("forward", "search_forward"))

NO_TANGENT = "missing", "the backward pass counts as a constant"
everywhere("resize_bilinear", NO_TANGENT, np.ones((1, 3, 4, 1)))
everywhere("sparse_add", NO_TANGENT, np.ones(4), np.ones(4))

EMPTY_SEGMENT = "singular", "NaN from a division by zero in an empty segment"
everywhere("segment_mean segment_max segment_min", EMPTY_SEGMENT, [[1.0]], [1])
everywhere("unsorted_segment_max unsorted_segment_min", EMPTY_SEGMENT, [[1.0]], [1], 2)

everywhere("fake_quant_args fake_quant_vars fake_quant_per_channel", NO_TANGENT, [0.5])
