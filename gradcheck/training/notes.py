"""What is worth knowing of a training step, though it is no wrong gradient."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import ml_dtypes
import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array
from gradcheck.observing.events import Update, Weight
from gradcheck.observing.observer import Observer
from gradcheck.text import listing
from gradcheck.training.bookkeeping import Account


def _note(text: str, weights: Iterable[Weight]) -> list[str]:
    names = [weight.name for weight in weights]
    return [f"{text}: {listing(names)}"] if names else []


def of_weights(
    accounts: list[Account], observer: Observer, chosen: Collection[Weight], unclaimed: list[Weight]
) -> list[str]:
    updates = [account.update for account in accounts]
    handed = {w: g for update in updates for w, g in update.gradients.items() if w in chosen}
    used = {w for account in accounts for w in account.gradient}.union(handed)
    own = (w for step in observer.steps if step.model for w in step.model.trainable_weights)
    unread = [] if observer.framework.passes_weights else list(map(observer.weight, own))
    idle = [w for w in dict.fromkeys([*handed, *unread]) if handed.get(w) is None and w in chosen]
    by_hand = {w for update in updates if update.by_hand for w in update.gradients}
    written = observer.overwritten().items()
    moved = [
        w for w, old in written if w in used - by_hand and _has_moved(old, observer.value_of(w))
    ]
    return [
        *_note(
            "these trainable weights get no gradient, so they never train",
            [w for w in idle if w not in unclaimed],
        ),
        *_note("these get a gradient, but no optimizer has them, so they never train", unclaimed),
        *_note("the step overwrites these besides its update, and that was not judged", moved),
        *(note for update in updates for note in _of_lost_updates(update, observer)),
    ]


def _has_moved(old: Array, new: Array) -> bool:
    """A step that moves a weight and moves it back leaves no more than rounding."""
    ulps = limits.FEW_ULPS * ml_dtypes.finfo(old.dtype).eps
    old, new = (np.asarray(x, np.promote_types(x.dtype, np.float32)) for x in (old, new))
    return bool(np.abs(new - old).max(initial=0) > ulps * np.abs(old).max(initial=0))


def _of_lost_updates(update: Update, observer: Observer) -> list[str]:
    """An update of less than half an ulp leaves an entry as it was."""
    shares, dtype = {}, None
    for weight, sizes in update.sizes.items():
        value = observer.value_of(weight)
        half_ulps = np.spacing(np.abs(value)).astype(np.float32) / 2
        if sizes.any() and (share := np.mean((sizes < half_ulps)[sizes > 0])) > limits.LOST:
            shares[weight], dtype = share, value.dtype
    text = (
        f"at this learning rate most entries of these {dtype} weights would get an update of less "
        "than half an ulp, which is lost. Keep them in float32"
    )
    return _note(text, shares)


def of_account(account: Account) -> list[str]:
    update, notes = account.update, list(dict.fromkeys(account.update.notes))
    if update.by_hand:
        return [*notes, "the update was compared up to one positive factor"]
    if account.by_hand is not None and not account.findings:
        return [*notes, account.by_hand.explanation]
    weights = list(account.weights.values())
    if not account.is_usual and not account.findings and not np.allclose(weights, 1, limits.SHARP):
        factors = listing(list(dict.fromkeys(f"{weight:.4g}" for weight in weights)))
        notes.append(
            f"the loop multiplies the gradients by {factors} on their way to the optimizer"
        )
    return notes
