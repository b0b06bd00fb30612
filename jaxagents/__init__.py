"""The data path of reinforcement learning in JAX."""
