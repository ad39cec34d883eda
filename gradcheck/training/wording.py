"""What a result says of each fault of a loop."""

from __future__ import annotations

LABELS = "the optimizer got", "the losses give"
NOT_CLEARED = (
    "a sum of gradients is never cleared, so each step applies those of the earlier steps again"
)
NOT_HANDED = "the optimizer gets no gradient at all, though the loss has one for this weight"
NOT_FINITE = "the optimizer is handed a NaN or an infinity"
OVERFLOWED = (
    "the gradients overflow under the loss scale of {:g}, and the optimizer is handed them all the "
    "same: with a GradScaler, call scaler.step(optimizer), not optimizer.step()"
)
UNREACHED = "this weight never reaches the optimizer, or its gradient is None"
NEGATED = "the gradient is negated on its way to the optimizer, so the step climbs the loss"
DROPPED = (
    "{} of the {} backward passes at {} are cleared before the optimizer's step: clear the "
    "gradients once for each update"
)
BEFORE_UNSCALING = (
    "{} at {} clips the gradients while they still have the loss scale of {:g}, so the limit is "
    "that much too low: unscale them first, as `scaler.unscale_(optimizer)` does, or leave the "
    "clipping to a Keras optimizer"
)
NOT_AS_DECLARED = "the step does not clip its gradients, though `clip` says that it does"
DECLARE_THE_CLIP = "If that is meant, pass the same clipping as `clip=`, or use the framework's own"
COMPILED = "the compiled backward pass gives other gradients than its ops do one by one"
UNEXPLAINED = (
    "what the optimizer gets is not the sum of the losses' gradients, so the loop changes them on "
    'the way. If that is meant, list "{}" in `intended`'
)
NOT_SYNCHRONISED = (
    "the ranks hand their optimizers different gradients, so their weights drift apart. Call the "
    "DistributedDataParallel wrapper and not its `.module`, and run the last backward pass of each "
    "update outside `no_sync`"
)
ACROSS_RANKS = (
    "it hands values to other ranks, and their gradients do not all come back. "
    "torch.distributed.nn.functional has collectives that return them"
)
RAISES = "the loss at {} cannot be computed again, as that raises {}"
OTHER_VALUE = (
    "the loss at {} was {:.6g}, and {:.6g} when it was computed again, so it depends on state that "
    "could not be put back"
)
OTHER_GRADIENT = (
    "the loss at {} has another gradient when it is computed again, so a tensor reaches it by a "
    "way that could not be followed"
)
OTHER_DRAWS = (
    "the step draws other random numbers than the loss does, as dropout does on micro-batches. "
    "Pass as `loss` a function that calls the model as the step does"
)


def scale_mistakes(scale: float, framework: str) -> dict[str, float]:
    """Each misuse of a loss scale, with the factor that it leaves in the gradients."""
    if scale == 1:
        return {}
    unapplied = "the loss scale was not applied: take the gradient of optimizer.scale_loss(loss)"
    still_scaled = "the gradients are still scaled, or the loss scale was applied twice"
    if framework == "torch":
        still_scaled += ": with a GradScaler, call scaler.step(optimizer), not optimizer.step()"
    return {unapplied: 1 / scale, still_scaled: scale}
