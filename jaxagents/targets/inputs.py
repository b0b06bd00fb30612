"""What every target does before its equation: check the arrays, find the runs, mask the rest."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxagents._core import runs
from jaxagents._core.arrays import as_array, as_bounded, as_fraction, as_real, sum_dtype
from jaxagents._core.checks import check_shape
from jaxagents._core.devices import Method, check_method
from jaxagents._core.errors import is_traced, mistake
from jaxagents._core.flags import as_flags, not_flags, spoil
from jaxagents._core.rows import mask, spread
from jaxagents.targets.recurrence import Link, solve

_FLAGS = ("terminated", "truncated", "valid", "active")
_DECAYS = ("discount", "lambda_")
_CLIPS = ("clip_rho", "clip_pg_rho")
_NEVER_NEGATIVE = dict.fromkeys(_CLIPS, "To clip nothing, pass float('inf').")
_NEVER_NEGATIVE["ratios"] = "For log-ratios, pass jnp.exp(log_ratios)."
_WITHIN_A_TURN = {"discount": 1, "lambda_": 1, "next_values": 0}


@dataclass(frozen=True)
class Boundaries:
    """Where the runs of `[T, ...]` rows end, with the operations that must stop there."""

    goes_on: jax.Array
    method: Method

    def link(self, term: jax.Array, decay: jax.Array) -> Link:
        return Link(term, decay, self.goes_on)

    def accumulate(self, term: jax.Array, decay: jax.Array) -> jax.Array:
        """`x[t] = term[t] + decay[t] * x[t + 1]`, within each run."""
        return solve(self.link(term, decay), self.method)

    def next(self, x: jax.Array) -> jax.Array:
        """The next row's `x` within each run, and zero at its end."""
        return jnp.where(self.goes_on, runs.following(x), 0)


def evaluate(
    equation: Callable[..., Any],
    numbers: dict[str, Any],
    flags: tuple[Any, ...],
    stop_gradient: bool,
    method: Method,
    static: tuple[Any, ...] = (),
) -> Any:
    """Calls `equation(boundaries, *static, **numbers)`, jitted.

    `flags` is (terminated, truncated, valid), and then `active` if the target takes it. The
    equation gets floats of one dtype that are zero in invalid rows, and `next_values` that are
    also zero in terminated ones.
    """
    check_method(method)
    for name, value in {**numbers, "terminated": flags[0]}.items():
        if value is None:
            raise TypeError(mistake(name, "an array", None))
    shape = as_array(numbers["rewards"], "rewards").shape
    if not shape:
        raise ValueError(mistake("rewards", "shape [T, ...]", shape, "Time is the first axis."))
    given = {k: as_flags(x, k) for k, x in zip(_FLAGS, flags, strict=False) if x is not None}
    for name, value in given.items():
        _check_flags(value, name, shape)
    for name, value in numbers.items():
        if name == "discount":
            fix = "Use a value such as 0.99."
            numbers[name] = as_bounded(value, name, -1, 1, fix, given.get("valid"))
        elif name == "lambda_":
            numbers[name] = as_fraction(value, name, given.get("valid"))
        elif name in _NEVER_NEGATIVE:
            fix = _NEVER_NEGATIVE[name]
            numbers[name] = as_bounded(value, name, 0, math.inf, fix, given.get("valid"))
        else:
            numbers[name] = as_real(value, name)
    for name, value in numbers.items():
        if name not in _DECAYS + _CLIPS or jnp.ndim(value):
            check_shape(value, name, shape, "rewards")
    wrong = not_flags(*(spread(jnp.asarray(x), shape) for x in flags if is_traced(x)))
    return _evaluate(equation, static, bool(stop_gradient), method, numbers, given, wrong)


def _check_flags(flags: Any, name: str, shape: tuple[int, ...]) -> None:
    """Flags have the rewards' shape, or two or more of its leading axes.

    One axis is not enough, since `[B]` would pass for `[T]` whenever B = T.
    """
    if flags.ndim > len(shape) and flags.shape[: len(shape)] == shape and flags.shape[-1] != 1:
        fix = "For a reward that agents share, repeat it: jnp.stack([rewards] * agents, -1)."
        raise ValueError(mistake(name, f"shape {shape}, like rewards", flags.shape, fix))
    if len(shape) <= 2 or flags.ndim >= len(shape):
        check_shape(flags, name, shape, "rewards")
    elif flags.ndim < 2 or flags.shape != shape[: flags.ndim]:
        expected = f"shape {shape}, like rewards, or two or more of its leading axes"
        raise ValueError(mistake(name, expected, flags.shape, "Give it both time and lanes."))


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _evaluate(
    equation: Callable[..., Any],
    static: tuple[Any, ...],
    stop_gradient: bool,
    method: Method,
    numbers: dict[str, jax.Array],
    flags: dict[str, jax.Array],
    wrong: jax.Array | None,
) -> Any:
    numbers, flags = jax.tree.map(jnp.asarray, (numbers, flags))  # For `jax.disable_jit`.
    shape = numbers["rewards"].shape
    flags = {name: spread(x, shape) for name, x in flags.items()}
    if shape[1:] == (1,):  # XLA vectorises the last axis, so drop it if its size is 1.
        numbers, flags, wrong = jax.tree.map(
            lambda x: x[:, 0] if x.ndim else x, (numbers, flags, wrong)
        )
    dtype = sum_dtype(*(x for name, x in numbers.items() if name not in _DECAYS + _CLIPS))
    numbers = {name: x.astype(dtype) for name, x in numbers.items()}
    if wrong is not None:
        numbers["rewards"] = spoil(wrong & flags.get("valid", True), numbers["rewards"])
    for name in sorted(numbers.keys() & _NEVER_NEGATIVE):
        numbers[name] = jnp.where(numbers[name] < 0, jnp.nan, numbers[name])
    if "valid" in flags:
        numbers = {k: jnp.where(flags["valid"], x, 0) if x.ndim else x for k, x in numbers.items()}
    if "next_values" in numbers:
        numbers["next_values"] = jnp.where(flags["terminated"], 0, numbers["next_values"])
    if stop_gradient:
        numbers = jax.lax.stop_gradient(numbers)
    ends = runs.Flags(flags["terminated"], flags.get("truncated", False), flags.get("valid"))
    goes_on = jnp.asarray(ends.goes_on)
    if "active" in flags:
        active = flags["active"] & flags.get("valid", True)
        numbers = _as_turns(numbers, active, goes_on)
        if not stop_gradient:
            # Rows outside any turn reach no result, but a NaN in them would reach the gradient.
            numbers = mask(_in_a_turn(active, goes_on), numbers)
    results = equation(Boundaries(goes_on, method), *static, **numbers)
    if "active" in flags:
        results = mask(active, results)
    return jax.tree.map(lambda x: x.reshape(shape), results)


def _as_turns(
    numbers: dict[str, jax.Array], active: jax.Array, goes_on: jax.Array
) -> dict[str, jax.Array]:
    """Changes the numbers so that an equation gives each active row the target of its turn.

    A *turn* is an active row and the inactive rows that follow it in its run, such as a tool's
    tokens or another player's moves. Within a turn nothing is discounted and nothing is estimated,
    so the equation just adds up its rewards. Only its last row keeps its `discount`, `lambda_`
    and `next_values`.
    """
    within = goes_on & ~runs.following(active)
    changed = {
        name: jnp.where(within, neutral, numbers[name])
        for name, neutral in _WITHIN_A_TURN.items()
        if name in numbers
    }
    if "values" in numbers:
        changed["values"] = jnp.where(active, numbers["values"], 0)
    return numbers | changed


def _in_a_turn(active: jax.Array, goes_on: jax.Array) -> jax.Array:
    """False for the rows before their run's first active row."""
    time = jax.lax.broadcasted_iota(jnp.int32, active.shape, 0)
    last_active = jax.lax.cummax(jnp.where(active, time, -1))
    return time - last_active <= runs.positions(active, goes_on)
