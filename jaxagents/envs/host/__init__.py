"""Environments that run in Python: their protocol, their lanes, and the two loops over them."""
