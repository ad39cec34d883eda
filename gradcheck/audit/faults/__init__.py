"""TensorFlow's and Keras's own faults, each with a small input that shows it.

docs/tensorflow-faults.md has the right and the wrong value at each input. The tests confirm
every one by plain central differences, without gradcheck's numerics.
"""

from gradcheck.audit.faults import first_order, forward_mode, half_precision, second_order, xla
from gradcheck.audit.faults.record import FAULTS

__all__ = ["FAULTS", "first_order", "forward_mode", "half_precision", "second_order", "xla"]
