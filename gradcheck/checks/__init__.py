"""The public checks, one to a file.

`check` and `blame` hand a bound call to `gradcheck.pipeline`. Most of the others compare two runs,
through `baseline` and `comparison`.
"""
