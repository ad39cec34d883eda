"""TensorFlow behind the protocol."""

from gradcheck.frameworks.loading import require_installed

require_installed("tensorflow")
