"""Functions of tensors only: attention, quantised matrices, grouped matmuls and the chunked loss."""
