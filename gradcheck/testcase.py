"""The checks as assertions, for absl and `tf.test` users."""

from __future__ import annotations

from typing import Any

from absl.testing import parameterized

import gradcheck
from gradcheck.results.result import Result

__unittest = True  # keeps these frames out of unittest's tracebacks
__tracebackhide__ = True


class TestCase(parameterized.TestCase):
    """Each method takes the arguments of its check, and raises unless the verdict is "pass"."""

    def assertGradients(self, fn: Any, args: Any = (), **options: Any) -> Result:
        return gradcheck.check(fn, args, **options).raise_for_verdict()

    def assertPrecision(self, fn: Any, args: Any = (), **options: Any) -> Result:
        return gradcheck.check_precision(fn, args, **options).raise_for_verdict()

    def assertDeterministic(self, fn: Any, args: Any = (), **options: Any) -> Result:
        return gradcheck.check_determinism(fn, args, **options).raise_for_verdict()

    def assertBackendsAgree(self, fn: Any, args: Any = (), **options: Any) -> Result:
        return gradcheck.check_backends(fn, args, **options).raise_for_verdict()

    def assertReversible(
        self, forward: Any, inverse: Any, args: Any = (), **options: Any
    ) -> Result:
        return gradcheck.check_reversible(forward, inverse, args, **options).raise_for_verdict()

    def assertReplicasAgree(self, fn: Any, args: Any = (), **options: Any) -> Result:
        return gradcheck.check_replicas(fn, args, **options).raise_for_verdict()

    def assertContexts(self, fn: Any, args: Any = (), **options: Any) -> Result:
        return gradcheck.check_contexts(fn, args, **options).raise_for_verdict()

    def assertTrainStep(self, model: Any, x: Any, y: Any = None, **options: Any) -> Result:
        return gradcheck.check_train_step(model, x, y, **options).raise_for_verdict()

    def assertValues(self, actual: Any, expected: Any, **options: Any) -> Result:
        return gradcheck.check_values(actual, expected, **options).raise_for_verdict()
