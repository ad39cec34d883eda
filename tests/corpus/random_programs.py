"""Random compositions of ordinary ops, half of them with one planted fault.

A program's label comes from its twin: the same ops in plain float64, differenced here with NumPy.
A program is kept only if the twin settles its label, as right, or as wrong by 0.3% or more
(2% in 16 bits).
"""

from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from planted import layer_norm

SHAPES = [(2, 3), (3, 4), (4, 8), (8, 16), (16, 40), (32, 64), (70, 100), (128, 256)]
VARIANTS = ("plain", "16-bit", "saturated")
# The causes that are true of each fault.
CAUSES = {
    "scale": {"scale"},
    "sign": {"sign"},
    "dropped": {"missing"},
    "tail": {"missing"},
    "clipped": {"upstream"},
    "unsummed": {"broadcast"},
    "overwritten": {"repeated_indices"},
}


def swap(x):
    return tf.reshape(tf.transpose(x), x.shape)


UNARY = {
    "tanh": tf.tanh,
    "sin": tf.sin,
    "sigmoid": tf.sigmoid,
    "relu": tf.nn.relu,
    "leaky_relu": tf.nn.leaky_relu,
    "elu": tf.nn.elu,
    "gelu": tf.nn.gelu,
    "softplus": tf.nn.softplus,
    "abs": tf.abs,
    "softmax": lambda x: 4 * tf.nn.softmax(x),
    "log_softmax": tf.nn.log_softmax,
    "layer_norm": layer_norm,
    "log": lambda x: tf.math.log(1 + x * x),
    "root": lambda x: tf.sqrt(0.5 + x * x),
    "bell": lambda x: tf.exp(-x * x / 4),
    "normalize": lambda x: 2 * tf.nn.l2_normalize(x, -1),
    "cumsum": lambda x: tf.cumsum(x, 1) / x.shape[1] ** 0.5,
    "centre": lambda x: x - tf.reduce_mean(x, 0) / 2,
    "peak": lambda x: x - tf.reduce_max(x, 1, keepdims=True) / 2,
    "clip": lambda x: tf.clip_by_value(x, -1.5, 1.5),
    "where": lambda x: tf.where(x > 0.25, x, x * x * 4 / (0.9375 + x * x)),
    "swap": swap,
    "roll": lambda x: tf.roll(x, 1, 1),
    "sort": tf.sort,
}
BINARY = {
    "add": tf.add,
    "subtract": lambda a, b: a - b / 2,
    "gate": lambda a, b: a * tf.tanh(b),
    "divide": lambda a, b: a / (1 + b * b),
    "maximum": lambda a, b: tf.maximum(a, b / 2 + 0.125),
    "attend": lambda a, b: tf.nn.softmax(a @ tf.transpose(b) / a.shape[1]) @ b + a,
}
WEIGHTED = {"dense": tf.matmul, "bias": tf.add, "gain": tf.multiply, "gather": tf.gather}
ENDINGS = {
    "all": lambda y: y,
    "rows": lambda y: tf.reduce_sum(y * y, 1),
    "mean": lambda y: tf.reduce_mean(y * y),
    "fitted": lambda y: tf.reduce_mean(tf.nn.softplus(-24 - tf.tanh(y))),
    "confident": lambda y: tf.sigmoid(12 * y),
    "entropy": lambda y: tf.reduce_sum(tf.nn.softmax(16 * y) * tf.nn.log_softmax(16 * y), 1),
}
# What NumPy computes, and its slope.
IN_NUMPY = {"tanh": (np.tanh, lambda x: 1 - tf.tanh(x) ** 2), "sin": (np.sin, tf.cos)}


@dataclass
class Op:
    name: str
    sources: tuple
    dtype: str
    hidden: str = ""  # "function", "numpy" or "variable"
    weight: object = None
    variable: object = None
    fault: str = ""
    factor: float = 1.0


@dataclass
class Program:
    x: np.ndarray
    ops: list
    ending: str
    compiled: dict = field(default_factory=dict)

    @property
    def fault(self):
        return next((op.fault for op in self.ops if op.fault), "")

    @property
    def variables(self):
        return [op.variable for op in self.ops if op.variable is not None]

    def __call__(self, x, twin=None, faulty=True):
        """`twin` holds a float64 tensor for each variable, and asks for plain float64 ops."""
        values, weights = [x], iter(twin or ())
        for op in self.ops:
            dtype = "float64" if twin is not None else op.dtype
            args = [tf.cast(values[k], dtype) for k in op.sources]
            if op.variable is not None:
                args.append(op.variable if twin is None else next(weights))
            elif op.weight is not None:
                args.append(op.weight if op.name == "gather" else op.weight.astype(dtype))
            fn = {**UNARY, **BINARY, **WEIGHTED}[op.name]
            if op.fault and faulty:
                fn = with_fault(fn, op)
            elif twin is None and op.hidden == "numpy":
                fn = through_numpy(*IN_NUMPY[op.name])
            if twin is None and op.hidden == "function":
                if (id(op), faulty) not in self.compiled:
                    self.compiled[id(op), faulty] = tf.function(fn, autograph=False)
                fn = self.compiled[id(op), faulty]
            values.append(fn(*args))
        y = values[-1]
        return ENDINGS[self.ending](y)


def through_numpy(forward, slope):
    @tf.custom_gradient
    def outside(x):
        return tf.constant(forward(x.numpy())), lambda dy: tf.convert_to_tensor(dy) * slope(x)

    return outside


def with_fault(fn, op):
    def spoiled(pull, dy, args):
        if op.fault == "clipped":
            return pull(tf.clip_by_value(dy, -1e-3, 1e-3))
        if op.fault == "unsummed":
            return [pull(dy)[0], pull(dy * tf.one_hot(0, dy.shape[0], dtype=dy.dtype)[:, None])[1]]
        if op.fault == "overwritten":
            return [tf.tensor_scatter_nd_update(0 * args[0], op.weight[:, None], dy)]
        first, *rest = pull(dy)
        width = first.shape[1]
        kept = np.arange(width) < width - max(width // 8, 1)
        factors = {"scale": op.factor, "sign": -1, "dropped": 0, "tail": kept}
        return [first * np.asarray(factors[op.fault], first.dtype.as_numpy_dtype), *rest]

    def apply(*given):
        count = 1 if op.name == "gather" else len(given)

        @tf.custom_gradient
        def planted(*args):
            def pull(dy):
                with tf.GradientTape() as tape:
                    tape.watch(args)
                    y = fn(*args, *given[count:])
                return [tf.convert_to_tensor(g) for g in tape.gradient(y, list(args), dy)]

            return fn(*args, *given[count:]), lambda dy: spoiled(
                pull, tf.convert_to_tensor(dy), args
            )

        return planted(*(tf.identity(tensor) for tensor in given[:count]))

    return apply


def draw(rng, variant):
    rows, width = SHAPES[rng.integers(len(SHAPES))]
    main = str(rng.choice(["float32", "float32", "float64"]))
    mixed, ops, types = rng.random() < 0.3, [], ["float32", "float64"]
    if variant == "16-bit":
        types = [main := str(rng.choice(["bfloat16", "float16"])), "float32"]
    for count in range(1, rng.integers(5, 31) + 1):
        family = [UNARY, BINARY, WEIGHTED][rng.choice(3, p=[0.5, 0.25, 0.25])]
        name = str(rng.choice(list(family)))
        sources = (count - 1, int(rng.integers(count))) if family is BINARY else (count - 1,)
        op = Op(name, sources, str(rng.choice(types)) if mixed else main)
        op.hidden = "function" if rng.random() < 0.04 else ""
        if name in IN_NUMPY and rng.random() < 0.5:
            op.hidden = "numpy"
        if name == "gather":
            op.weight = np.append(rng.permutation(rows)[:-1], 0).astype("int32")
            op.weight[0] = 0
        elif family is WEIGHTED:
            shape, scale = ((width, width), width**-0.5) if name == "dense" else (width, 0.5)
            op.weight = (rng.normal(size=shape) * scale + (name == "gain")).astype(op.dtype)
            op.variable = tf.Variable(op.weight) if rng.random() < 0.6 else None
        ops.append(op)
    x = rng.normal(size=(rows, width)).astype(main)
    endings = list(ENDINGS)[3:] if variant == "saturated" else ["all", "all", "rows", "mean"]
    return Program(x, ops, str(rng.choice(endings)))


def plant(program, rng):
    op = program.ops[rng.integers(len(program.ops))]
    kinds = ["scale", "scale", "sign", "dropped", "tail", "clipped"]
    kinds += ["unsummed"] * 6 * (op.name in ("bias", "gain") and op.variable is not None)
    kinds += ["overwritten"] * 6 * (op.name == "gather")
    op.fault, op.factor = str(rng.choice(kinds)), float(rng.choice([1.01, 0.98, 1.1, 0.5, 2.0]))


def twin_gradients(program, upstream, faulty):
    point = [tf.constant(np.asarray(a, "float64")) for a in (program.x, *program.variables)]
    with tf.GradientTape() as tape:
        tape.watch(point)
        y = program(point[0], point[1:], faulty)
    found = tape.gradient(y, point, tf.constant(upstream), unconnected_gradients="zero")
    return point, [tf.convert_to_tensor(g).numpy() for g in found]


def is_settled(program, rng, variant):
    """Whether the twin has a slope that its tape matches, and any fault really shows in it."""
    y = program(tf.constant(program.x), faulty=False)
    if not np.isfinite(y.numpy()).all():
        return False
    upstream = rng.normal(size=y.shape)
    point, right = twin_gradients(program, upstream, faulty=False)
    sizes = [np.linalg.norm(g) for g in right]
    if not np.isfinite(sizes).all() or min(sizes) <= 1e-6 * max(*sizes, variant != "saturated"):
        return False
    vector, step = [rng.normal(size=g.shape) for g in right], 1e-8
    moved = ([p + t * v for p, v in zip(point, vector, strict=True)] for t in (step, -step))
    up, down = (np.vdot(upstream, program(m[0], m[1:], faulty=False)) for m in moved)
    claimed = sum(np.vdot(g, v) for g, v in zip(right, vector, strict=True))
    if not abs((up - down) / (2 * step) - claimed) < 1e-4 * max(sizes):
        return False
    if not program.fault:
        return True
    wrong = twin_gradients(program, upstream, faulty=True)[1]
    least = 1.9e-2 if variant == "16-bit" else 3e-3
    return any(
        np.linalg.norm(a - b) > least * s for a, b, s in zip(wrong, right, sizes, strict=True)
    )


def random_program(seed, number, variant="plain"):
    """Odd numbers have a fault."""
    rng = np.random.default_rng([seed, number])
    while True:
        program = draw(rng, variant)
        if number % 2:
            plant(program, rng)
        if is_settled(program, rng, variant):
            return program
