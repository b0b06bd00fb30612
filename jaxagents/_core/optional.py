"""Libraries that load on first use, or only if the user loads them."""

import importlib
import sys
from types import ModuleType
from typing import Any


def import_optional(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Imports `module`, or says which `package` to install for `purpose`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        message = f"{purpose} needs {package}, which did not import ({error})."
        raise ImportError(f"{message} Install it: pip install '{package}'") from error


def is_nnx_type(cls: type, *bases: str) -> bool:
    """Whether `cls` descends from one of Flax NNX's classes of these names.

    NNX is never imported here: it reaches into JAX's internals, so a new JAX can break it.
    """
    nnx: Any = sys.modules.get("flax.nnx")
    return nnx is not None and any(issubclass(cls, getattr(nnx, base)) for base in bases)
