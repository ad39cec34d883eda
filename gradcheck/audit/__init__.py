"""TensorFlow's own differentiable ops, declared for `gradcheck audit`: a file for each family."""
