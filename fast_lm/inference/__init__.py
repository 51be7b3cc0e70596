"""Using a model without training it: generated answers and speculative decoding."""
