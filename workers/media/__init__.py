"""Results as the bytes of a file."""
