"""Which tokens are trained, which tokens see each other, and the loss over the trained ones."""
