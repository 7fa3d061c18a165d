"""Transforms that make a loaded model faster or smaller, and leave its code alone."""
