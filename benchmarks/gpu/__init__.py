"""Everything that needs a GPU, as one command: `python benchmarks/gpu`. `sections.py` lists what it runs."""
