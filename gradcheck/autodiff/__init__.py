"""The door to TensorFlow: tapes and backends, nests, variables, state and devices."""
