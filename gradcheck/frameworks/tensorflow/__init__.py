"""TensorFlow behind the protocol."""
