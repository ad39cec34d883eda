"""Training loops, as JAX runs them."""
