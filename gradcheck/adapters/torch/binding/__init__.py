"""From a user's function and arguments to a function of flat tensors."""
