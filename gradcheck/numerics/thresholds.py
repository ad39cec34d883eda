"""Every tuned constant, with the decision that it governs and its reason.

An ulp is the spacing of a type's numbers, and `eps` is the ulp of 1. A suffix such as `_32` gives
the width of the arithmetic that a constant is for. Two decisions never share a constant just
because their values are equal, so each can be tuned alone.
"""

from __future__ import annotations

from gradcheck.numerics.layout import EPS32, Layout

# The verdict

WORST_RESOLUTION = 1e-2  # a pass must have been able to see a 1% error
# The relative error that never counts as a fault. Right gradient code still rounds, approximates,
# and keeps constants in float32.
ALLOWANCE_64, ALLOWANCE_32, ALLOWANCE_ULPS = 1e-7, 1e-4, 2
GOAL = 10  # in allowances: once the resolution is this fine, more runs are not worth their cost
# A sum dilutes one wrong term, so a sum is looked into at this share of the allowance.
SUSPICION = 1 / 4
QUIET_SUM = 2.5e-5  # a small Jacobian with more relative noise than this is compared row by row
ZERO_ALONE = 1e-4  # a smaller slope counts as zero, even with no other gradient to compare it with
FAINT = 1e-9  # of the largest gradient: below this, float64's own rounding may be all there is
LOST = 0.5  # if rounding takes this share of a gradient, there is no verdict
DECISIVE = 4  # a gap of this many error bounds is clearly real
NEGLIGIBLE = 1 / 64  # an effect below this share of another cannot be its cause
SHARP = 2.0**-10  # a slope with a smaller relative error needs no further measurement


def allowance(eps: float) -> float:
    """The relative error that is never held against a gradient."""
    return max(ALLOWANCE_32, ALLOWANCE_ULPS * eps) if eps >= EPS32 else ALLOWANCE_64


def worst_resolution_of_runs(eps: float) -> float:
    """Two runs are compared in their own type, and one ulp of bfloat16 is already 0.8%."""
    return 0.1 if eps > 2.0**-10 else WORST_RESOLUTION


def is_half(eps: float) -> bool:
    """Whether this is the `eps` of a 16-bit type."""
    return eps > EPS32


# Rounding

# How far a kernel's result may be off, in ulps of its neighbours. 16-bit kernels sum in 32 bits.
SUM_ULPS, SUM_ULPS_16 = 16, 2
RUN_ULPS, RUN_ULPS_16 = 256, 4  # the same for a whole function
FEW_ULPS = 4  # how far a value may be off by the time that an op reads it
NOISE_MARGIN = 3.0  # a few samples understate noise, so the largest one is multiplied by this
ZERO_IF_UNSTEADY = 1 / 8  # a faint gradient is noise if rounding anew changes it by this share
OTHER_ROUNDING = 1 + 3 / 128  # a factor on a cotangent that changes every rounding, and little else
NUDGES = (1, 3, 2, 5, 4, 7)  # in ulps: moves of the input that make the real function round anew
RESULT_NUDGES = (-2, -1, 1, 2)  # in ulps: moves of each op's result that make the twin round anew
# How many runs get such moves. A long run averages its rounding by itself, so it needs fewer.
ROUNDING_RUNS, ROUNDING_RUNS_COSTLY = 6, 2
NEARBY_POINTS = (1, -1.5, 2)  # a gap must recur at all of these, as rounding may mimic it at one
ROUND_DIGITS = 4  # a number with so few binary digits may be a threshold, and is not moved off it
JITTERED_RUNS = 16  # enough for one of them to cross a kink that lies within rounding
OVERFLOW_HEADROOM = 16  # a slope within this factor of its type's limit may overflow on the way
# A mask such as -1e9 stands this far above its neighbours, and is at least this large itself.
MASK_GAP, MASK_SIZE = 2.0**8, 2.0**10
MODERATE_MASK = 2.0**7  # masks as well as any, and costs a score beside it only seven bits


def rounding_of_a_sum(eps: float) -> float:
    """The relative error that one kernel is allowed."""
    return eps * (SUM_ULPS_16 if is_half(eps) else SUM_ULPS)


def rounding_of_a_run(eps: float) -> float:
    """The relative difference between two runs that is allowed whatever was measured."""
    return eps * (RUN_ULPS_16 if is_half(eps) else RUN_ULPS)


# A row of an op's result is lost if it is off by this many ulps of its largest entry, and by this
# many ulps of a typical entry of the whole result.
LOST_ROW_ULPS, FAINTEST_ROW_ULPS = 64, 8


def lost_share(eps: float) -> float:
    """The share of a row that one op may lose: at least what a pass resolves, at most a quarter."""
    return min(max(LOST_ROW_ULPS * eps, WORST_RESOLUTION), LOST / 2)


# Comparing two runs

INPUT_NUDGES, INPUT_NUDGES_16 = (3, -5, 7), (1, -1, 2)  # in ulps: moves that show a run's noise
RUN_MARGIN, RUN_MARGIN_16 = 8.0, 2.0  # two runs may differ by this many times that noise
MOST_RUN_NOISE = 2.0**-10  # of a tensor's scale: the most that independent rounding may excuse
KINK_MARGIN = 1.5  # a gap within this many times what a jittered run shows lies on a kink
SAME_IN_FLOAT32 = 2.0**-10  # a float32 replay this near to the float32 run computes the same thing

# Cotangents

# A backward pass must be linear. These sizes reach past any clip or threshold that users set, and
# past the division by a mean over millions of entries. 16 bits lack the range for them.
SMALL_COTANGENT, LARGE_COTANGENT = 2.0**-12, 2.0**30
PROOF_COTANGENT_16 = 2.0**-4  # the size that a proof uses in their place in float16
FLOAT16_PEAK = 2.0**12  # the cotangent is scaled until the backward pass peaks here in float16
FLOAT16_LEAST_PEAK = 2.0**8  # a backward pass that peaks above this is left as it is
OVERFLOW_BACKOFF = 2.0**-4  # the factor on the cotangent after a backward pass has overflowed
RESCALINGS = 4  # how often the cotangent is scaled in these ways

# Step sizes. An exponent is a power of two, of the input's natural scale.

SINGLE_EXPONENT = -26  # the square root of float64's eps, where rounding and curvature balance
PAIR_EXPONENTS = (-17, -28)  # far enough apart that no one artefact gives both the same slope
# Three step sizes for the slope, and a far finer one that exposes noise and aliasing.
QUICK_EXPONENTS_32, QUICK_EXPONENTS_64 = (-3, -4, -5, -12), (-12, -13, -14, -26)
SPARSE_EXPONENTS_32, SPARSE_EXPONENTS_64 = range(1, -18, -2), range(1, -36, -3)
ONE_SIDED_EXPONENTS_32, ONE_SIDED_EXPONENTS_64 = (-6, -9, -12), (-20, -27, -34)
LONG_EXPONENTS = (10, 9, 8)  # for an opaque op: a linear one, such as a resize, is exact at these
TOP_EXPONENT = 4  # a faint slope may show only well above the input's own scale
ZERO_EXPONENT = -12  # zero has no ulp, so it is given that of a number this small
DENSE_OCTAVES = 13  # near the input's scale and at the top, a full sweep takes every power of two
# Uneven mantissas keep a sweep from resonating with binary rounding or a periodic function.
MANTISSAS = (1.0, 1.125, 0.9375, 1.0625, 0.875)
# An input such as 1000 ± 1 varies on the scale of its spread, and not of its size. That scale is
# this many median deviations, and at most this many times smaller than its size.
SPREADS, LARGEST_OFFSET = 8, 2.0**9

# Reading a sweep of step sizes

TRUNCATION_MARGIN, GAP_MARGIN = 2.0, 1.5  # factors on a window's own estimates of those two errors
VETO = 2.0  # a coarse window counts only within this many error bounds of every finer one
MOST_DRIFT = 4e-4  # the share of a slope that steady rounding explains; more shows as noise
SLOW_CONVERGENCE = 8.0  # in error bounds: how far off a slope may be if it is mostly error
SHORTEST_SWEEP_FOR_KINKS = 8  # fewer step sizes cannot tell a kink from curvature

# Kinks, jumps and staircases

STEADY = 0.15  # a gap or a power is real if it changes by less than this between step sizes
SINGULAR_POWER = 0.9  # a change that follows a lower power of the step size has no slope
JUMP_ULPS = 256  # a smaller jump is rounding
TINY_JUMP = 2.0**-11  # a jump below this share of an output's swing is taken for rounding
STAIRCASE_ULPS = 8.0  # the same share, in ulps, where the function rounds on purpose
BISECTIONS = 24  # an exponential on its way to overflow looks like a jump for a dozen
JUMP_SHARE = 1 / 24  # a jump keeps at least this share of the change through them
ROUGH = 2.0**-10  # noise above this share of an output is structure too fine to measure
BESIDE_A_KINK = 2.0**12  # in ulps: enough to leave a kink, and too little to cross another
FURTHEST_BESIDE_A_KINK = 2.0**-12  # the limit of that move, as a share of the input's scale
# An entry lies on a kink if its gradient differs by this share between two sides of the point.
KINK_SHARE_32, KINK_SHARE_64 = 0.15, 2.0**-10
FAINTEST_KINK = 2.0**-10  # for that test, an entry counts as at least this share of a typical one
KINK_RETRIES = 4  # how often a probe starts again after its disagreement has ended on a kink
TIE_ULPS = 256  # the smallest step size of the test for a tie
TIE_FACTORS = (2.0, 5.0, 0.125)  # multiples of that step size, at all of which a tie must show
TIE_DIRECTIONS = 4  # random directions in which the other entries move during that test
SIDES_OF_A_TIE = 4  # points beside a tie, at all of which autodiff must give the measured slope

# Effort

# Every input entry is moved alone up to this many entries, tensors and outputs.
SMALL_INPUT, FEW_TENSORS, SMALL_OUTPUT = 512, 16, 2048
TINY_INPUT = 16  # with so few entries, the number of outputs does not matter
EXPENSIVE_ENTRIES = 64  # in float32 each entry takes a sweep, so more than these are probed first
LARGEST_TABLE = 1 << 22  # entries of a Jacobian that is held in memory
LARGEST_EXHAUSTIVE = 1 << 16  # input entries, each of which costs two runs or more
LARGEST_FULL_SWEEP = 1 << 20  # outputs for which a hundred runs are held in memory
LARGEST_KEPT = 1 << 20  # entries in float64 that stay in memory to save a run
# The same for a gradient, and for the weights that a twin keeps widened. A larger model computes
# them again, tensor by tensor.
LARGEST_KEPT_GRADIENT = LARGEST_KEPT_WEIGHTS = 1 << 22
FEWEST_KEPT_VJPS, MOST_KEPT_VJPS = 2, 128  # within these limits, as many VJPs as that allows
COSTLY_WORK = 1 << 22  # a function that computes more entries in one run gets no full sweep
OP_OVERHEAD = 1 << 13  # what launching an op costs, in such entries
# With no twin, entries are swept one by one while their number times that work stays below this.
LARGEST_SWEPT_WORK = 1 << 28
LARGEST_TABLED_WORK = 1 << 30  # the same in a twin, where an entry takes only two runs
MODEL_TENSORS = 8  # a function of more tensors is a model, in which one fault spoils many of them
MOST_REFERENCE_ROWS = 512  # VJPs or JVPs that are spent on building a whole Jacobian
# Each of these limits how many wrong tensors get an expensive treatment of their own.
MOST_BISECTED, MOST_BISECTED_IN_A_MODEL = 8, 3  # bisecting a failed probe
MOST_MEASURED = 3  # measuring an entry that differs from the built-in rules
MOST_MEASURED_NON_FINITE = 8  # measuring an entry whose gradient is not finite
MOST_NARROWED = 8  # finding the output that differs most from a reference
MOST_IDLE_RULES = 8  # beyond this many, the calls of a rule from one line are judged only once
# A function with no twin is run again, to see whether it is random. A few random bits, such as
# dropout on three entries, can repeat by chance, so far more runs come before a failure.
REPEATS, REPEATS_BEFORE_FAILING = 4, 24


def is_a_model(inputs: Layout) -> bool:
    return len(inputs.blocks) > MODEL_TENSORS


# Probes

# Tensors share a probe if their sensitivities lie within this factor. With a wider spread, the
# strongest one would have to move by less than its type can show.
GROUP_SPREAD_32, GROUP_SPREAD_64 = 2.0**5, 2.0**14
PROGRESS = 0.75  # a probe that leaves less than this share of its tensors unresolved is repeated
NOISY_OUTPUT = 1e3  # an output with this many times the typical error only adds noise to a sum
SMALLEST_QUANTILE_SAMPLE = 36  # outputs from which that typical error is taken
SLIGHT_GAP = 16  # in error bounds: a smaller gap in one central difference is measured again
SECOND_STEP_SIZE = 16 * OTHER_ROUNDING  # the factor on the step size of that second measurement
CLEAR_SLOPE = 16  # in error bounds: an output with such a slope contradicts a zero gradient

# The twin

OTHER_ARITHMETIC = 2.0**12  # in ulps: an op this far from its float64 result is not the same op
CANCELLATION_MOVE = 2.0**-10  # a relative move of an op's inputs, to see how large its terms are
# Moves that prove a recording, tried in turn. The large one shows faint leaks, and the small ones
# stay on one branch of the user's code.
PROOF_MOVES = (2.0**-5, 2.0**-12, 2.0**-20)
NEARBY_MOVE = 2.0**-5  # a move of the real function's inputs that is unlikely to leave its domain
FEW_OPS = 8  # if one of so few ops is opaque, the twin gains little over the real function
SMALL_CONSTANT = 64  # a 16-bit array with more entries is data, and no constant of a formula
# When ops are differenced one by one, a change is magnified until it moves the op's outputs by
# this share of the step size, at most this many times, and while the op bends by less than this.
SMALLEST_RESPONSE, MAGNIFICATIONS, LARGEST_BEND = 2.0**-10, 4, 2.0**-10
LEDGER_SPREAD = 2.0**7  # the ledger evens out sensitivities by at most this factor


def other_arithmetic(eps: float) -> float:
    """The relative gap beyond which two results do not come from the same computation."""
    return min(OTHER_ARITHMETIC * eps, 1 / 4)


# Explanations

SAMPLE = 6  # entries that are measured to test a hypothesis
OTHER_POINT = 8  # in safe moves: how far away a constant factor is looked for again
MOST_UNCOUNTED = 0.1  # with more undecided entries than this share, no count of wrong ones is given
SOLVER_ERROR = 2.5e-3  # the largest even error for which an `rtol` is suggested
RTOL_MARGIN = 4  # a suggested `rtol` is this many times the largest error seen
# Activations this small, in a function of more tensors than this, explain an inconclusive result.
VANISHED, DEEP_MODEL_TENSORS = 1e-6, 16

# The tolerances that a report recommends. None of these bears on a verdict.
ALLCLOSE_MARGIN = 3  # over the largest error seen, which later draws will exceed
# The fewest and the most draws, and the entries that their forward passes may compute in all.
ALLCLOSE_DRAWS, ALLCLOSE_WORK = (8, 64), 1 << 25
ALLCLOSE_FAR_TIGHTER = 3  # an input that needs this many times less gets a tolerance of its own
ALLCLOSE_REACH = 1 / 2  # how far an entry moves, as a share of its size or its tensor's spread
