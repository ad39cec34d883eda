"""Derivatives, as PyTorch runs them."""
