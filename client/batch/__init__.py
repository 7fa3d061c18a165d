"""Prompt files, and the folder of results that a batch keeps."""
