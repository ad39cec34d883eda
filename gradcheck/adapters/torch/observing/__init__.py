"""Training loops, as PyTorch runs them."""
