"""Weights in (hub, FP8, 4-bit, lit-gpt) and out (resume, adapter, merge)."""
