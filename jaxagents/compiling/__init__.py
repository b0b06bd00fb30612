"""`function_in_tf1`: `jax.jit` for methods and functions that update their objects."""
