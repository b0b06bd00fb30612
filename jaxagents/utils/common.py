"""`function_in_tf1`, where TF-Agents keeps it."""

from jaxagents.compiling.decorator import function_in_tf1

__all__ = ["function_in_tf1"]
