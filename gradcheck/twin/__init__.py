"""Builds the twin: a recorded run of a function and its derivative, replayed in float64.

The first stages of a check live here, in this order: `record`, `prove`, `op_validation`, `build`
and `validate`. They end in a `TracedFunction`, which holds the real function and its twin, each as
a `Problem` for the judge.
"""
