"""Functions of tensors only: attention, quantised matrices, grouped products and the chunked loss."""
