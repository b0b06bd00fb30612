"""Batches of arrays or of any Python iterable, read eagerly or inside compiled code."""
