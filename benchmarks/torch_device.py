"""PyTorch's peers run where JAX does."""

from typing import Any

import jax
import numpy as np
import torch

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


def to_torch(array: Any) -> torch.Tensor:
    return torch.tensor(np.ascontiguousarray(array), device=DEVICE)


def to_numpy(array: Any) -> np.ndarray:
    return np.asarray(array.cpu() if isinstance(array, torch.Tensor) else array)


def finished(result: Any) -> Any:
    """Waits for PyTorch, as `jax.block_until_ready` does for JAX."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return result
