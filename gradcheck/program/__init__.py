"""A recorded run as plain data, in a form that is the same for every framework.

`program` has the data, `interpreter` the one loop that runs it, and `proof` the test that a
recording has missed nothing. `ordering` moves ops to save memory. An adapter supplies the `kernels`
that run single ops.
"""
