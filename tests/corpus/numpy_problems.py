"""Problems for the judge in plain NumPy, whose derivatives are written by hand."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from gradcheck.judge.analytic import AnalyticDerivative
from gradcheck.judge.comparator import Comparator
from gradcheck.judge.judge import judge
from gradcheck.judge.outcome import Outcomes
from gradcheck.judge.problem import Precision
from gradcheck.numerics.compare import Slack
from gradcheck.numerics.function import RealFunction
from gradcheck.numerics.layout import Layout, epsilon
from gradcheck.numerics.sampling import signed_weights
from gradcheck.numerics.scales import Scales
from gradcheck.numerics.vectors import Vector, undefined

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
dtypes, seeds = st.sampled_from(["float32", "float64"]), st.integers(0, 2**16)

SMOOTH = {
    "sin": (np.sin, np.cos),
    "exp": (np.exp, np.exp),
    "atan": (np.arctan, lambda x: 1 / (1 + x * x)),
    "root": (lambda x: np.sqrt(1 + x * x), lambda x: x / np.sqrt(1 + x * x)),
}


class NumpyProblem:
    """`fn(x)`, with `rule(x, cotangent)` as its VJP, or `rule(x, tangent)` as its JVP.

    `x` is split into `tensors` of equal size, and `built_in` is the VJP of the built-in rules.
    """

    backward_draws_anew = False
    has_custom_rules = True
    closed_entries = 0
    safe_move = 2.0**-5

    def __init__(self, fn, rule, x, tensors=1, built_in=None, forward_mode=False):
        self._given = fn, rule, tensors, built_in, forward_mode
        self._rule, self._built_in, self.forward_mode = rule, built_in, forward_mode
        self.point, self.y, eps = x, fn(x), epsilon(x.dtype)
        self.inputs = Layout((f"x{k}", (x.size // tensors,), x.dtype) for k in range(tensors))
        self.outputs = Layout([("y", self.y.shape, x.dtype)])
        self.x = Vector.split(self.inputs, x)
        self.precision, self.scales = Precision(eps, 0.0), Scales(self.x)
        self.function = RealFunction(lambda move: fn(x + move.joined()), self.y, self.outputs, eps)

    def moved(self, move):
        fn, rule, *rest = self._given
        return NumpyProblem(fn, rule, (self.point + move.joined()).astype(self.point.dtype), *rest)

    def _applied(self, rule, vector):
        return Vector.split(self.inputs, np.asarray(rule(self.point, vector), self.point.dtype))

    def vjp(self, cotangent, blocks):
        return self._applied(self._rule, cotangent).parts(blocks)

    def jvp(self, tangent):
        """The forward-mode problems are elementwise, so their Jacobians are symmetric."""
        return self._applied(self._rule, tangent.joined()).joined()

    def built_in_vjp(self, cotangent, blocks):
        if self._built_in is None:
            return undefined(blocks)
        return self._applied(self._built_in, cotangent).parts(blocks)

    def rounding_estimate(self, cotangent, tangent, step_size):
        return self.precision.eps * abs(tangent.dot(self.vjp(cotangent, tangent.blocks)))

    def comparator(self, slack=None):
        rng = np.random.default_rng(1)
        cotangent = signed_weights(rng, self.y.size).astype(self.point.dtype)
        return Comparator(AnalyticDerivative(self, cotangent), slack or Slack(), rng)

    def outcomes(self, exhaustive, slack=None):
        found = Outcomes.blank(self.inputs.blocks)
        with np.errstate(all="ignore"):
            judge(self.comparator(slack), found, exhaustive)
        return list(found.values())

    def outcome(self, exhaustive, slack=None):
        (only,) = self.outcomes(exhaustive, slack)
        return only


def elementwise(fn, slope, x, **options):
    """A problem whose rule multiplies by `slope(x)`."""
    return NumpyProblem(fn, lambda x, vector: vector * slope(x), x, **options)


def point(seed, size, dtype="float64"):
    return np.random.default_rng(seed).normal(size=size).astype(dtype)
