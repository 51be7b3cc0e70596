"""A model's tensors on disk, in every format that we read."""
