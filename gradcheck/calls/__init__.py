"""Binds a user's function, with its arguments and its state, so that it can be run many times.

`call` turns it into a function of a flat list of tensors, and `engine` runs that function and its
derivatives from the same state each time. The other modules make variants of a call.
"""
