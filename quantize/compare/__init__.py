"""`quadtone compare`: the same requests through two models, measured and shown on a page."""
