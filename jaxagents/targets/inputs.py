"""What every target does before its equation: check the arrays, find the runs, mask the rest."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp

from jaxagents._core import runs
from jaxagents._core.arrays import as_array, as_bounded, as_real, sum_dtype
from jaxagents._core.checks import check_shape
from jaxagents._core.devices import Method, check_method
from jaxagents._core.eager import jit
from jaxagents._core.errors import is_traced, mistake
from jaxagents._core.flags import as_flags, not_flags, spoil
from jaxagents._core.rows import mask, spread
from jaxagents.targets.recurrence import Link, solve

_FLAGS = ("terminated", "truncated", "valid", "active")
_MAY_BE_SCALARS = ("discount", "lambda_", "clip_rho", "clip_pg_rho")
# The least and the greatest value of each number that has limits, and the advice beyond them.
_LIMITS = {
    "discount": (-1, 1, "Use a value such as 0.99."),
    "lambda_": (0, 1, "Use a value such as 0.95."),
    "ratios": (0, math.inf, "For log-ratios, pass jnp.exp(log_ratios)."),
    "clip_rho": (0, math.inf, "To clip nothing, pass float('inf')."),
    "clip_pg_rho": (0, math.inf, "To clip nothing, pass float('inf')."),
}
_WITHIN_A_TURN = {"discount": 1, "lambda_": 1, "next_values": 0}


class Rows(SimpleNamespace):
    """What an equation reads: its target's numbers, as attributes, and where their runs end.

    The numbers are `[T, ...]` floats of one dtype, or scalars. They are zero in invalid rows, and
    `next_values` is also zero in terminated ones.
    """

    goes_on: jax.Array
    method: Method

    def accumulate(self, term: jax.Array, decay: jax.Array) -> jax.Array:
        """`x[t] = term[t] + decay[t] * x[t + 1]`, within each run."""
        return solve(Link(term, decay, self.goes_on), self.method)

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
    """Calls `equation(rows, *static)`, jitted, on the `Rows` of these numbers.

    `flags` is (terminated, truncated, valid), and then `active` if the target takes it.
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
        if name in _LIMITS:
            numbers[name] = as_bounded(value, name, *_LIMITS[name], given.get("valid"))
        else:
            numbers[name] = as_real(value, name)
        if name not in _MAY_BE_SCALARS or jnp.ndim(numbers[name]):
            check_shape(numbers[name], name, shape, "rewards")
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


@partial(jit, static_argnums=(0, 1, 2, 3))
def _evaluate(
    equation: Callable[..., Any],
    static: tuple[Any, ...],
    stop_gradient: bool,
    method: Method,
    numbers: dict[str, jax.Array],
    flags: dict[str, Any],
    wrong: jax.Array | None,
) -> Any:
    # Under `jax.disable_jit`, the arguments arrive as NumPy arrays and Python floats.
    numbers, flags = jax.tree.map(jnp.asarray, (numbers, flags))
    shape = numbers["rewards"].shape
    flags = {name: spread(x, shape) for name, x in flags.items()}
    if shape[1:] == (1,):  # XLA vectorises the last axis, so drop it if its size is 1.
        numbers, flags, wrong = jax.tree.map(
            lambda x: x[:, 0] if x.ndim else x, (numbers, flags, wrong)
        )
    dtype = sum_dtype(*(x for name, x in numbers.items() if name not in _MAY_BE_SCALARS))
    numbers = {name: x.astype(dtype) for name, x in numbers.items()}
    if wrong is not None:
        numbers["rewards"] = spoil(wrong & flags.get("valid", True), numbers["rewards"])
    # A traced number could not be refused, so a negative ratio or clip becomes NaN.
    for name in sorted(numbers.keys() & {"ratios", "clip_rho", "clip_pg_rho"}):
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
    results = equation(Rows(goes_on=goes_on, method=method, **numbers), *static)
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
