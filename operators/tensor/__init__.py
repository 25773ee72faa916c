"""Making tensors, and moving their values about."""
