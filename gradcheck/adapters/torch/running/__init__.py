"""Derivatives and training steps, as PyTorch runs them."""
