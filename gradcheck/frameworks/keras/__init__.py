"""Keras's layers and training steps."""
