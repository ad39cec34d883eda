"""Training loops, as TensorFlow runs them."""
