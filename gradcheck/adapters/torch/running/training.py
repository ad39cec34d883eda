"""A PyTorch step as it is run."""

from __future__ import annotations

from typing import Any

import torch

from gradcheck.adapters.torch.running.updates import TorchUpdates
from gradcheck.errors import UsageError
from gradcheck.frameworks import nests
from gradcheck.frameworks.keras import models
from gradcheck.frameworks.keras.layers import is_layer
from gradcheck.frameworks.keras.models import Batch
from gradcheck.frameworks.protocol import Framework
from gradcheck.frameworks.training import Training


class TorchTraining(Training):
    def __init__(self, framework: Framework, step: Any, batch: Batch, loss: Any) -> None:
        __tracebackhide__ = True
        if isinstance(step, torch.nn.Module) and not is_layer(step):
            raise UsageError(
                f"model is a {type(step).__name__}, which has no training step: pass the function "
                "that runs one, with its backward() and optimizer.step(), or use `check`"
            )
        super().__init__(framework, step, batch, loss)

    def _new_updates(self) -> TorchUpdates:
        return TorchUpdates(self.framework, self.shrink)

    def _as_batch(self, batch: Batch) -> Batch:
        with torch.random.fork_rng(devices=[]):  # a DataLoader draws its order
            return super()._as_batch(batch)

    def _fresh_batch(self) -> Batch:
        """A step may write to its batch."""

        def fresh(_: str, part: Any) -> Any:
            return (
                self.framework.as_argument(part, False) if isinstance(part, torch.Tensor) else part
            )

        found: Batch = nests.map_leaves(fresh, self.batch, "")
        return found

    def _train_step(self) -> None:
        __tracebackhide__ = True
        self.step.train_step(models.packed(self._fresh_batch()))
