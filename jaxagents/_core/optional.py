"""Loading an optional library on first use."""

import importlib
from types import ModuleType


def import_optional(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Imports `module`, or says which `package` to install for `purpose`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        message = f"{purpose} needs {package}, which did not import ({error})."
        raise ImportError(f"{message} Install it: pip install '{package}'") from error
