"""Fourier and cosine transforms, and framing."""

import tensorflow as tf

from gradcheck import array
from gradcheck.audit.declare import register_op, register_ops

LINE, PLANE, CUBE = (array(shape, complex=True) for shape in ("n", (2, 3), (2, 1, 2)))

register_ops(tf.signal, "fft ifft", LINE)
register_ops(tf.signal, "fft2d ifft2d", PLANE)
register_ops(tf.signal, "fft3d ifft3d", CUBE)
register_ops(tf.signal, "rfft fftshift", array(6))
register_op("rfft_odd", tf.signal.rfft, array(5))
register_op("rfft_padded", lambda x: tf.signal.rfft(x, [8]), array(5))
register_op("rfft2d", tf.signal.rfft2d, array((2, 4)))
register_op("irfft", tf.signal.irfft, array(3, complex=True))
register_op("irfft_odd", lambda x: tf.signal.irfft(x, [5]), array(3, complex=True))
register_op("irfft2d", tf.signal.irfft2d, PLANE)
register_ops(tf.signal, "dct idct", array(4))
register_op("frame", lambda x: tf.signal.frame(x, 3, 2, pad_end=True), array(6))
register_op("overlap_and_add", lambda x: tf.signal.overlap_and_add(x, 2), array((2, 3)))
register_op("stft", lambda x: tf.signal.stft(x, 4, 2), array(6))
