"""Every tuned constant, with its reason. A "last place" is the spacing of a type's numbers."""

from __future__ import annotations

from gradcheck.numerics.layout import EPS32

# The verdict

WORST_RESOLUTION = 1e-2  # a pass must have seen a 1% error
# Right gradient code still rounds, approximates, and keeps constants in float32.
ALLOWANCE_64, ALLOWANCE_32, ALLOWANCE_PLACES = 1e-7, 1e-4, 2
GOAL = 10  # allowances: at this resolution more evaluations stop being worth their cost
SUSPICION = 1 / 4  # of the allowance: a sum dilutes one wrong term, so it is looked into sooner
QUIET_SUM = 2.5e-5  # of a small Jacobian: with more noise than this, it is compared row by row
# With no other gradient to compare with, a slope is zero below this share of a slope of 1.
ZERO_ALONE = 1e-4
FAINT = 1e-9  # of the strongest gradient: below this, float64's own rounding may be all there is
LOST = 0.5  # of a gradient: rounding that takes this much leaves no verdict


def allowance(eps: float) -> float:
    """The relative error that is never held against a gradient."""
    return max(ALLOWANCE_32, ALLOWANCE_PLACES * eps) if eps >= EPS32 else ALLOWANCE_64


def worst_resolution_of_runs(eps: float) -> float:
    """Two runs are compared in their own type, and bfloat16's last place is already 0.8%."""
    return 0.1 if eps > 2.0**-10 else WORST_RESOLUTION


def is_half(eps: float) -> bool:
    return eps > EPS32


# Rounding

# How far a kernel's result may be off, at the scale of its neighbours. 16 bits are summed in 32.
PLACES_OF_A_SUM, PLACES_OF_A_SUM_16 = 16, 2
FEW_PLACES = 4  # that a value has come to be off, by the time that an op reads it
PLACES_OF_A_RUN, PLACES_OF_A_RUN_16 = 256, 4  # the same for a whole function
NOISE_MARGIN = 3.0  # times the largest noise seen: a few samples understate it
ZERO_IF_UNSTEADY = 1 / 8  # a faint gradient that another rounding changes by this share
OTHER_ROUNDING = 1 + 3 / 128  # an upstream factor that changes every rounding, and little else
NUDGES = (1, 3, 2, 5, 4, 7)  # in last places: moves that change roundings, and keep ties and zeros
# Two runs of one function may differ by this many times what such moves of the input do.
INPUT_NUDGES, INPUT_NUDGES_16, RUN_MARGIN, RUN_MARGIN_16 = (3, -5, 7), (1, -1, 2), 8.0, 2.0
NEARBY_POINTS = (1, -1.5, 2)  # at any one of them, rounding may mimic a fault's gap
ROUND_DIGITS = 4  # binary: a number with no more may be a threshold, and is not moved off it
JITTERED_RUNS = 16  # enough for one of them to cross a kink that lies within rounding
RESULT_NUDGES = (-2, -1, 1, 2)  # in last places: how far off each result of a backward pass may be
ROUNDING_RUNS, ROUNDING_RUNS_COSTLY = 6, 2  # with such results; a long pass averages by itself
# A backward pass must be linear. These reach past any clip or threshold that users set, and past
# the division by a mean over millions of entries. 16 bits lack the range for them.
SMALL_UPSTREAM, LARGE_UPSTREAM = 2.0**-12, 2.0**30
LOSS_SCALES_16 = (1.0, 2.0**-4, 2.0**-8, 2.0**-12)  # tried in turn until nothing overflows
# A mask such as -1e9 stands this far above its neighbours, and is at least this large itself.
MASK_GAP, MASK_SIZE = 2.0**8, 2.0**10


def places_of_a_sum(eps: float) -> float:
    return eps * (PLACES_OF_A_SUM_16 if is_half(eps) else PLACES_OF_A_SUM)


def places_of_a_run(eps: float) -> float:
    """The relative difference between two runs that is allowed whatever was measured."""
    return eps * (PLACES_OF_A_RUN_16 if is_half(eps) else PLACES_OF_A_RUN)


# Steps, as powers of two of an input's natural scale

GLANCE_STEP = -26  # the square root of float64's last place: rounding and curvature balance
SECOND_GLANCES = (-17, -28)  # far enough apart that no one artefact gives both the same slope
# Three steps for the slope, and a far finer one that exposes noise and aliasing.
QUICK_STEPS_32, QUICK_STEPS_64 = (-3, -4, -5, -12), (-12, -13, -14, -26)
SPARSE_STEPS_32, SPARSE_STEPS_64 = range(1, -18, -2), range(1, -36, -3)
ONE_SIDED_STEPS_32, ONE_SIDED_STEPS_64 = (-6, -9, -12), (-20, -27, -34)
TOP_STEP = 4  # a faint slope may show only well above the input's own scale
ZERO_SCALE = -12  # zero has no last place, so it is given that of a number this small
DENSE_OCTAVES = 13  # near the input's scale and at the top, a full ladder takes every octave
# Uneven mantissas keep a ladder from resonating with binary rounding or a periodic function.
MANTISSAS = (1.0, 1.125, 0.9375, 1.0625, 0.875)
# An offset input varies on the scale of its spread: this many median deviations, within a limit.
SPREADS, LARGEST_OFFSET = 8, 2.0**9

# Reading a ladder

TRUNCATION_MARGIN, GAP_MARGIN = 2.0, 1.5  # on a window's own estimates of those two errors
VETO = 2.0  # a coarse window must lie within this many bounds of every finer one
MOST_DRIFT = 4e-4  # of a slope, that steady rounding explains; a faster drift shows as noise
SLOW_CONVERGENCE = 8.0  # bounds: a slope that is mostly error may converge slowly
SHARP = 2.0**-10  # a relative error at which a reading needs no further steps
FEWEST_STEPS_FOR_KINKS = 8

# Kinks, jumps and staircases

STEADY = 0.15  # a gap or a power that changes by less than this from step to step is real
SINGULAR_POWER = 0.9  # a change that follows a lower power of the step has no slope
JUMP_PLACES = 256  # a smaller jump is rounding
TINY_JUMP = 2.0**-11  # of an output's swing: taken for rounding, unless the function has steps
BISECTIONS = 24  # an exponential on its way to overflow looks like a jump for a dozen
JUMP_SHARE = 1 / 24  # of its change, that a jump keeps through them
ROUGH = 2.0**-10  # noise above this share of an output is structure too fine to measure
TIE_STEPS = (2.0, 5.0, 0.125)  # multiples of a step, at all of which a tie must show alike
BESIDE_A_KINK = 2.0**12  # last places: enough to leave a tie, and too little to cross anything else
EXPLAINS = 1 / 64  # an effect below this share of a disagreement is not its cause

# Effort

# Up to these sizes every input entry is moved alone.
SMALL_INPUT, FEW_TENSORS, SMALL_OUTPUT, TINY_INPUT = 512, 16, 2048, 16
LARGEST_TABLE = 1 << 22  # entries of a Jacobian that is held in memory
LARGEST_EXHAUSTIVE = 1 << 16  # input entries, each of which costs two evaluations or more
LARGEST_LADDER = 1 << 20  # outputs for which a hundred evaluations are held in memory
LARGEST_KEPT = 1 << 20  # entries of a twin whose float64 copies stay in memory between runs
COSTLY_WORK = 1 << 22  # entries computed in one run, beyond which no full ladder is climbed
OP_OVERHEAD = 1 << 13  # what launching an op costs, in such entries
# Tensors move together if their gradients lie within this factor, for which steps have digits.
GROUP_SPREAD_32, GROUP_SPREAD_64 = 2.0**5, 2.0**14
PROGRESS = 0.75  # a probe that leaves fewer of its tensors unresolved is worth repeating
NOISY_OUTPUT = 1e3  # times the typical bound: such an output only adds noise to a sum
# One fault spoils every tensor upstream of it, so in a model only a few are traced by bisection.
MOST_TRACED, MOST_TRACED_IN_A_MODEL = 8, 3
MOST_REFERENCE_ROWS = 512  # pulls or pushes spent on building a reference's whole Jacobian
ATTEMPTS = 4  # at a disagreement that keeps ending on a kink

# The twin

OTHER_ARITHMETIC = 2.0**12  # last places: an op this far from its float64 twin is not the same op
# Moves that prove a recording. The large one shows faint leaks; the small keep to one branch.
PROOF_MOVES = (2.0**-5, 2.0**-12, 2.0**-20)
VANISHED = 1e-6  # activations this small are the likely reason for a model's inconclusive result
FEW_OPS = 8  # if one of so few has no float64 arithmetic, the twin gains little
LONG_STEPS = (10, 9, 8)  # a linear op, such as a resize, is exact at long ones
FLOAT16_PEAK = 2.0**12  # where the largest number of a backward pass is put, as a loss scale would
SMALL_CONSTANT = 64  # entries: a larger array in 16 bits is data, and no constant of a formula

# Explanations

SAMPLE = 6  # entries that are measured to test a hypothesis
MOST_UNCOUNTED = 0.1  # of the wrong entries, for their count to be given as an estimate
DECISIVE = 4  # bounds by which a hypothesis must differ from the truth to mean something
SOLVER_ERROR = 2.5e-3  # the largest even error for which an `rtol` is suggested
RTOL_MARGIN = 4  # of a suggested `rtol` over the largest error seen
