"""transformers' model with our layers in it: building it, adapting it, loading it and calling it on a micro-batch."""
