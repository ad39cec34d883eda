"""Results as JSON, terminal text, Markdown and HTML. Nothing here imports TensorFlow."""
