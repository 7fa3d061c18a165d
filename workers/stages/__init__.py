"""Encode, denoise and decode: slices of diffusers' blocks, each with the models that it runs."""
