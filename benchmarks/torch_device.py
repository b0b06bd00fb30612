"""PyTorch's peers run where JAX does."""

from typing import Any

import jax
import numpy as np

from benchmarks.timing import can_run, skip

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


def can_run_torch(name: str, *libraries: str) -> bool:
    """As `can_run`. A PyTorch that cannot use JAX's GPU would be no fair peer."""
    if not can_run(name, "torch", *libraries):
        return False
    import torch

    if DEVICE == "cuda" and not torch.cuda.is_available():
        skip(name, "torch with CUDA")
        return False
    return True


def to_torch(array: Any) -> Any:
    import torch

    return torch.tensor(np.ascontiguousarray(array), device=DEVICE)


def to_numpy(array: Any) -> np.ndarray:
    return np.asarray(array.cpu() if hasattr(array, "cpu") else array)


def finished(result: Any) -> Any:
    """Waits for PyTorch, as `jax.block_until_ready` does for JAX."""
    if DEVICE == "cuda":
        import torch

        torch.cuda.synchronize()
    return result
