"""Observes training code that is not changed: its losses, and what its optimizers are handed.

A loop cannot be run again at a moved point. So the calls that lead to each loss are kept in a
`Trace`, from which a `Replay` makes an ordinary function of the weights.
"""
