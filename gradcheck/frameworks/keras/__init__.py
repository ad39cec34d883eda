"""Keras's layers, models and optimizers."""
