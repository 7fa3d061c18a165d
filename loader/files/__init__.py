"""Finding files and reading their bytes. Nothing here knows what they mean."""
