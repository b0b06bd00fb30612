"""Windows of consecutive steps that never leave their run."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxagents._core import runs
from jaxagents._core.arrays import as_fraction, sum_dtype
from jaxagents._core.devices import dispatch, on_any_mesh
from jaxagents._core.draws import as_key, uniform_below
from jaxagents._core.eager import compiled
from jaxagents._core.errors import check_choice, mistake, static_int
from jaxagents._core.flags import holds_nan
from jaxagents._core.rows import mask, spread, take_rows
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents.history.steps import Steps, flags_of, in_lanes, with_flags

Pad = Literal["zeros", "edge"]


def as_discount(discount: ArrayLike, name: str = "discount") -> Any:
    """One number in [0, 1]."""
    checked = as_fraction(discount, name)
    if not isinstance(checked, float) and checked.ndim:
        fix = "Use jax.vmap for several. For one a step, use a target such as discounted_returns."
        raise ValueError(mistake(name, "a scalar", f"shape {checked.shape}", fix))
    return checked


@compiled("num_windows", "length", "before")
def sample_windows(
    key: jax.Array, steps: Steps, *, num_windows: int, length: int, before: int = 0
) -> Steps:
    """Draws windows of consecutive rows from a rollout or a data set. None leaves its run.

    Args:
        key: A random key.
        steps: `[T]` or `[T, B]`.
        num_windows: How many to draw, with replacement.
        length: The rows in a window, counting from the drawn one.
        before: How many earlier rows to put in front, for frame stacks and burn-in.

    Returns:
        `[before + length, num_windows]` steps with their source's flags. Row `before` is drawn
        uniformly among the valid steps. Where its run starts later or ends first, a window is
        padded with invalid rows of zeros.

    Examples:
        >>> import jax
        >>> import jaxagents as ja
        >>> steps = ja.Steps(None, None, [5.0], terminated=[True])
        >>> windows = ja.sample_windows(jax.random.key(0), steps, num_windows=1, length=2)
        >>> windows.reward.tolist(), windows.valid.tolist()
        ([[5.0], [0.0]], [[True], [False]])
    """
    return _sample(as_key(key, "key"), in_lanes(steps), *window_sizes(num_windows, length, before))


def window_sizes(num_windows: int, length: int, before: int) -> tuple[int, int, int]:
    return (
        static_int(num_windows, "num_windows"),
        static_int(length, "length", 1),
        static_int(before, "before"),
    )


def check_pad(pad: Pad) -> None:
    check_choice(pad, "pad", Pad)


@partial(jax.jit, static_argnums=(2, 3, 4))
@on_any_mesh
def _sample(key: jax.Array, steps: Steps, num_windows: int, length: int, before: int) -> Steps:
    shape, flags = steps.shape, flags_of(steps).with_is_first()
    seen = jnp.cumsum(steps.valid.ravel(), dtype=jnp.int32)
    draws = uniform_below(key, seen[-1:].sum(), num_windows).astype(jnp.int32)[None]
    offsets = jnp.arange(-before, length, dtype=jnp.int32)[:, None]
    source = dispatch("auto", _search, _look_up, seen, draws) + offsets * shape[1]
    exists = (source >= 0) & (source < seen.size)
    in_run = take_rows(flags, shape, source, exists).in_run_of(before)
    return take_rows(with_flags(steps, flags), shape, source, in_run)


def _search(seen: jax.Array, ranks: jax.Array) -> jax.Array:
    """The valid rows of these ranks, given how many valid rows have been `seen` by each row."""
    return jnp.searchsorted(seen, ranks, side="right").astype(jnp.int32)


def _look_up(seen: jax.Array, ranks: jax.Array) -> jax.Array:
    """`_search` by a table. On an accelerator, each halving of a search launches more kernels."""
    if not seen.size:
        return ranks
    rows = jnp.arange(len(seen), dtype=jnp.int32)
    rank = jnp.where(seen > runs.preceding(seen), seen - 1, len(seen))
    return jnp.zeros_like(seen).at[rank].set(rows, mode="drop")[ranks]


@compiled("before", discount=as_discount)
def n_step_transition(
    windows: Steps, discount: ArrayLike, *, before: int = 0
) -> tuple[jax.Array, jax.Array, PyTree]:
    """Folds each window into one transition, for the n-step target of its first row.

        reward = sum(discount**i * windows.reward[i] for i in range(k))
        weight = discount**k, or 0 if row k - 1 terminated
        target = reward + weight * value(next_observation)

    `k` counts the rows that are in the first row's run, and `next_observation` is that of the last.

    Args:
        windows: `[before + n, num_windows]` steps with a `next_observation`, or one window alone.
        discount: A scalar in [0, 1].
        before: How many earlier rows to skip, as given when the windows were drawn.

    Returns:
        `(reward, weight, next_observation)`, each `[num_windows, ...]`. The weight has the reward's
        shape. Where it is zero, so is each NaN or infinity of the successor. A window whose first
        row is invalid gives zeros.

    Raises:
        ValueError: The windows have no `next_observation`, or no row after those skipped.
    """
    rows, weight = in_lanes(windows), as_discount(discount)
    if rows.next_observation is None:
        fix = "Draw one more row, call windows.with_successors(), and drop that row again."
        raise ValueError(mistake("windows", "a next_observation", None, fix))
    if static_int(before, "before") >= len(rows.reward):
        raise ValueError(mistake("before", f"less than the {len(rows.reward)} rows", before))
    folded = _fold(jax.tree.map(lambda x: x[before:], rows), weight)
    return folded if len(windows.shape) == 2 else jax.tree.map(lambda x: x[0], folded)


@jax.jit
@on_any_mesh
def _fold(rows: Steps, discount: jax.Array) -> tuple[jax.Array, jax.Array, PyTree]:
    shape, valid = rows.shape, flags_of(rows).in_run_of(0)
    reward, weight, count = n_step_sum(rows.reward, rows.terminated, valid, discount)
    last = (count - 1) * shape[1] + jnp.arange(shape[1], dtype=jnp.int32)
    successors = take_rows(rows.next_observation, shape, last, count > 0)
    return reward, weight, finite_where_unused(successors, weight)


def finite_where_unused(successors: PyTree, discount: jax.Array) -> PyTree:
    """Zeroes each NaN and infinity of a successor whose discount is zero: `0 * NaN` is NaN."""
    is_used = (discount != 0).any(tuple(range(1, discount.ndim)))

    def leaf(x: jax.Array) -> jax.Array:
        return mask(spread(is_used, x.shape) | jnp.isfinite(x), x) if holds_nan(x) else x

    return jax.tree.map(leaf, successors)


def n_step_sum(
    rewards: jax.Array, terminated: jax.Array, valid: jax.Array, discount: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Folds the `k` valid rows that lead each `[n, N]` window into `(reward, discount, k)`."""
    dtype, count = sum_dtype(rewards), valid.sum(0, jnp.int32)

    def power(k: jax.Array) -> jax.Array:
        # The gradient of `0.0 ** 0.0` is NaN, so that power is never taken.
        return jnp.where(k > 0, jnp.asarray(discount, dtype) ** jnp.maximum(k, 1).astype(dtype), 1)

    powers = spread(power(jnp.arange(len(valid))), rewards.shape)
    reward = (powers * mask(valid, rewards).astype(dtype)).sum(0)
    alive = valid[0] & ~(valid & terminated).any(0)
    return reward, spread(jnp.where(alive, power(count), 0), reward.shape), count
