"""`BlameOnNaN`: `blame` from inside `fit`."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradcheck.adapters.tensorflow.running.watching import StopAtNonFinite
from gradcheck.calls.batches import as_fit_takes
from gradcheck.calls.bind import bind
from gradcheck.checks.announcing import announced
from gradcheck.checks.facts import described
from gradcheck.errors import UsageError, first_line
from gradcheck.frameworks.keras import models
from gradcheck.frameworks.loading import keras_backend, load
from gradcheck.frameworks.signatures import name_of
from gradcheck.pipeline.examine import examine
from gradcheck.pipeline.options import Options
from gradcheck.results.inconclusive import inconclusive
from gradcheck.results.result import Result, amended

_ELSEWHERE = (
    "the compiled loss and its gradient are finite on this batch, so look at what else the step "
    "does: its own arithmetic, the optimizer, or other random numbers"
)


class BlameOnNaN(StopAtNonFinite):
    """A Keras callback. At the first step whose loss or gradient is not finite, it stops `fit`,
    undoes that step, and prints what `blame` says of its batch.

    `result` holds that, `batch` the data, and `step` the number of steps that went before.
    """

    result: Result | None = None

    def on_train_begin(self, logs: object = None) -> None:
        if (backend := keras_backend()) != "tensorflow":
            raise UsageError(
                f"BlameOnNaN needs Keras's TensorFlow back end, and this is {backend}: stop with "
                "keras.callbacks.TerminateOnNaN, and pass that batch to check_train_step"
            )
        super().on_train_begin(logs)
        self.result = None

    def on_stop(self) -> None:
        self.result = _blame_batch(self.model, self.batch)
        print(f"\ngradcheck stopped training at step {self.step}, and undid that step:")
        print(self.result)


@announced
def _blame_batch(model: Any, batch: Any) -> Result:
    facts = {"name": name_of(model), "args": (), "check": "blame"}
    parts = as_fit_takes(models.unpacked(batch), model, load("tensorflow"))

    def loss() -> Any:
        return models.compiled_loss(model, *parts)

    try:
        with bind(loss, (), own_stream=True) as call, np.errstate(all="ignore"):
            call.drop_losses("")
            call.notes.clear()
            call.output_names, call.model, call.name = ["loss"], model, name_of(model)
            call.require_leaves()
            result = examine(call, None, None, Options(), blaming=True)
    except (ValueError, NotImplementedError) as error:  # it has no loss, or no `call`
        return inconclusive(
            "unsupported", f"the step's loss cannot be run alone: {first_line(error)}", **facts
        )
    causes = [c.cause for c in result.culprits] + [f.cause for f in result.findings]
    if "non_finite" not in causes:
        result = amended(result, notes=[*result.notes, _ELSEWHERE])
    return described(result, call, **facts)
