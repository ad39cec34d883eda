"""Binds a user's function, with its arguments and its state, so that it can be run many times.

`bind` gives a `Call`, which is a function of a flat list of tensors. An `Engine` runs that function
and its derivatives, from the same state each time. The other modules make variants of a call.
"""
