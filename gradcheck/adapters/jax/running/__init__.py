"""Derivatives, as JAX runs them."""
