"""Catching a Linen cell that draws random numbers of its own.

Linen makes a new key by counting calls in Python. A scan traces its cell once, so every row would
get the same dropout mask.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from jaxagents._core.errors import mistake

_FIX = (
    "Put typed keys in the inputs, shaped like the flags, and apply the module inside the cell: "
    "module.apply(params, carry, x, rngs={'dropout': keys.ravel()[0]})."
)


@contextlib.contextmanager
def linen_scopes() -> Iterator[dict[int, Any]]:
    """Gathers the root scopes of the Linen modules that the block calls, by identity."""
    scopes: dict[int, Any] = {}

    def note(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if (scope := context.module.scope) is not None:
            scopes[id(scope.root)] = scope.root
        return method(*args, **kwargs)

    linen = sys.modules.get("flax.linen")
    with linen.intercept_methods(note) if linen else contextlib.nullcontext():
        yield scopes


@contextlib.contextmanager
def no_hidden_draws(scopes: dict[int, Any]) -> Iterator[None]:
    """Refuses a block that takes a key from any of these scopes."""
    before = [_draws(scope.rng_counters) for scope in scopes.values()]
    yield
    if before != [_draws(scope.rng_counters) for scope in scopes.values()]:
        found = "a Linen module that calls make_rng, which would repeat one draw at every row"
        raise TypeError(mistake("cell", "one whose randomness is in its inputs", found, _FIX))


def _draws(counters: Any) -> int:
    """A scope's counters hold those of its children."""
    return sum(map(_draws, counters.values())) if isinstance(counters, dict) else counters
