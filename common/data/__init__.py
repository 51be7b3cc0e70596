"""Users' files -> rows -> token cache -> each step's batches."""
