"""Derivatives and training steps, as JAX runs them."""
