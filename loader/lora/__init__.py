"""Adapters: LoRA and its relatives, on any scheme, without changing a stored weight.

`file` reads a file into `changes`, `match` finds what each one changes in a model, `load` reads one rank's share of
them as `branches`, and `layers` runs those that a request picks.
"""
