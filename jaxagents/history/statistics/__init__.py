"""Means, variances and episode returns over valid rows."""
