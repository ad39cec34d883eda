"""A user's function with its arguments and its state, ready to run in any framework."""
