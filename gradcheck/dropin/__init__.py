"""Stand-ins for the gradient checkers of PyTorch and JAX, with their arguments and exceptions."""
