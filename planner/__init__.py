"""Estimates how a request would run on GPUs that are not here, from a model's file headers."""
