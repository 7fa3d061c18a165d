"""Adapters: reading their files, matching them to layers, and running them beside any scheme."""
