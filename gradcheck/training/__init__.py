"""Judges the updates that an observer has taken, by three questions.

1. Is each gradient the slope of its loss? That is the ordinary check (`slopes.py`).
2. Does the optimizer get those gradients? That is bookkeeping (`bookkeeping.py`).
3. Is that the loss that was declared, where there is one? (`declared.py`)
"""
