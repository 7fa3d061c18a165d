"""The first half of loading: every decision, from headers alone. `loader/fill.py` is the second."""
