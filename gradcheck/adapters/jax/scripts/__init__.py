"""What goes into a script that JAX alone can run."""
