"""Choosing between the algorithm that suits CPUs and the one that suits accelerators."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args

import jax

from jaxagents._core.errors import mistake

Method = Literal["auto", "sequential", "parallel"]
T = TypeVar("T")


def check_method(method: Method) -> None:
    if method not in get_args(Method):
        raise ValueError(mistake("method", f"one of {get_args(Method)}", repr(method)))


def dispatch(
    method: Method, sequential: Callable[..., T], parallel: Callable[..., T], *args: Any
) -> T:
    """Calls one of the two. `"auto"` waits for the platform being compiled for."""
    if method == "auto":
        return jax.lax.platform_dependent(*args, cpu=sequential, default=parallel)
    return sequential(*args) if method == "sequential" else parallel(*args)
