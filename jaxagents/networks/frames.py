"""Stacks of the latest observations: for a policy to act on, and again for its learner."""

import dataclasses
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxagents._core.arrays import as_arrays
from jaxagents._core.checks import check_leading, check_like, check_shape, same_structure
from jaxagents._core.devices import on_any_mesh
from jaxagents._core.eager import compiled
from jaxagents._core.errors import mistake, named_leaves, static_int
from jaxagents._core.flags import checked_flags
from jaxagents._core.rows import mask, where
from jaxagents._core.types import PyTree
from jaxagents.history.steps import Steps, checked_steps, from_fields
from jaxagents.history.windows import Pad, check_pad


class Seen(Protocol):
    """The part of a collector's `TimeStep` that a stack reads."""

    @property
    def observation(self) -> PyTree: ...
    @property
    def is_first(self) -> Any: ...
    @property
    def valid(self) -> Any: ...


@dataclasses.dataclass(frozen=True)
class FrameStack:
    """Stacks each lane's last `size` observations, as a replay's `stack=` does.

    Its state, the *frames*, is the observation with `[B, size, ...]` leaves, oldest first. A stack
    starts afresh where `is_first`, and nowhere else, so it goes on over a lost life that you mark
    terminated.

    Every leaf is stacked, an action mask too. To stack a part, pass
    `timestep.replace(observation=part)`, and replace both observations of the steps likewise.

    Args:
        size: How many observations a stack holds.
        pad: What stands before an episode's first observation: `"zeros"`, as in ALE, or `"edge"` to
            repeat it, as Gymnasium's `FrameStackObservation` does.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxagents as ja
        >>> def count(key, x, action, params):
        ...     return x + 1, x + 1, 0.0, x == 2, False, {}
        >>> spec = ja.specs.TensorSpec(())
        >>> collector = ja.envs.Collector(lambda *_: (1, 1), count, 1, action_spec=spec)
        >>> stack, state = ja.FrameStack(2), collector.init(jax.random.key(0))
        >>> def policy(frames, timestep, key):
        ...     return stack.push(frames, timestep), jnp.zeros(1), None
        >>> frames = stack.init(state.timestep)
        >>> stacked = stack.apply(frames, collector.collect(state, policy, frames, 3)[2])
        >>> stacked.observation[:, 0].tolist(), stacked.next_observation[:, 0].tolist()
        ([[0, 1], [1, 2], [0, 1]], [[1, 2], [2, 3], [1, 2]])
    """

    size: int
    pad: Pad = dataclasses.field(default="zeros", kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", static_int(self.size, "size", 1))
        check_pad(self.pad)

    @compiled("self")
    def init(self, timestep: Seen) -> PyTree:
        """The frames to start from: padding alone.

        Args:
            timestep: The first that the policy will see, a collector's `state.timestep`.
        """
        observation, _, valid = _read(timestep)
        return self._padding(observation, valid)

    @compiled("self")
    def push(self, frames: PyTree, timestep: Seen) -> PyTree:
        """The frames that end in this observation. Act on them, and keep them as policy state.

        Args:
            frames: From `init`, or from the last `push`.
            timestep: The one that the policy is given. An invalid lane adds no frame.

        Raises:
            ValueError: The frames are not a stack of this observation.
        """
        observation, is_first, valid = _read(timestep)
        frames = self._checked(frames, observation, "timestep.observation", valid.shape, valid.ndim)
        frames = where(is_first, self._padding(observation, valid), frames)
        return where(valid, _shifted(frames, observation, valid.ndim), frames)

    @compiled("self")
    def apply(self, frames: PyTree, steps: Steps) -> Steps:
        """Stacks a rollout's observations as `push` did, to learn from them.

        Args:
            frames: Those that the policy held before the first row, not those that it ended with.
            steps: `[T, B]` steps, or `[T]` for frames that have no axis of lanes. Steps built
                without `is_first` start an episode at each lane's first valid row, so give it to go
                on from an earlier rollout.

        Returns:
            The steps with `[T, B, size, ...]` observations, zero where invalid. `next_observation`
            is each stack moved on by the true successor.

        Raises:
            ValueError: The frames are not a stack of these observations.
        """
        steps = checked_steps(steps)
        rank, successor = len(steps.shape), steps.next_observation
        frames = self._checked(
            frames, steps.observation, "steps.observation", steps.shape[1:], rank
        )
        if successor is not None:
            check_like(successor, "next_observation", steps.observation, "observation")
        stacks, next_stacks = _stacks(self, frames, steps)
        return from_fields(vars(steps) | {"observation": stacks, "next_observation": next_stacks})

    def _padding(self, observation: PyTree, valid: jax.Array) -> PyTree:
        def repeated(x: Any) -> jax.Array:
            # The dtype is named so that the frames are never weakly typed.
            frame = jnp.expand_dims(jnp.asarray(x, x.dtype), valid.ndim)
            return jnp.repeat(frame, self.size, valid.ndim)

        return jax.tree.map(repeated, mask(valid & (self.pad == "edge"), observation))

    def _checked(
        self, frames: PyTree, observation: PyTree, name: str, lanes: tuple[int, ...], rank: int
    ) -> PyTree:
        """`frames` as arrays. `rank` is how many axes of `observation` come before a frame's."""
        frames = as_arrays(frames, "frames")
        if not same_structure(frames, observation):
            check_like(frames, "frames", observation, name)
        pairs = zip(named_leaves(frames, "frames"), jax.tree.leaves(observation), strict=True)
        for (path, leaf), seen in pairs:
            shape = (*lanes, self.size, *seen.shape[rank:])
            if (leaf.dtype, leaf.shape) != (seen.dtype, shape):
                expected = f"{seen.dtype}{list(shape)}, a stack of {self.size} of {name}"
                fix = "Make the frames with this stack's init, and give it unstacked observations."
                raise ValueError(mistake(path, expected, f"{leaf.dtype}{list(leaf.shape)}", fix))
        return frames


def _read(timestep: Seen) -> tuple[PyTree, jax.Array, jax.Array]:
    """A timestep's checked `observation`, `is_first` and `valid`."""
    if not all(hasattr(timestep, name) for name in ("observation", "is_first", "valid")):
        fix = "Pass state.timestep, or the timestep that the policy is given."
        raise TypeError(mistake("timestep", "a TimeStep", type(timestep).__name__, fix))
    # Frames may be integers, which could not show a bad flag as NaN, so traced ones are refused.
    is_first = jnp.asarray(checked_flags(timestep.is_first, "timestep.is_first"))
    valid = jnp.asarray(checked_flags(timestep.valid, "timestep.valid"))
    observation = as_arrays(timestep.observation, "timestep.observation")
    check_shape(valid, "timestep.valid", is_first.shape, "is_first")
    check_leading(observation, "timestep.observation", is_first.shape, "is_first")
    return observation, is_first, valid


def _shifted(frames: PyTree, newest: PyTree, axis: int) -> PyTree:
    """Drops the oldest frame along `axis`, and appends the `newest`."""

    def shift(stack: Any, frame: Any) -> jax.Array:
        kept = jax.lax.slice_in_dim(stack, 1, None, axis=axis)
        return jnp.concatenate([kept, jnp.expand_dims(frame, axis)], axis)

    return jax.tree.map(shift, frames, newest)


@partial(jax.jit, static_argnums=0)
@on_any_mesh
def _stacks(stack: FrameStack, frames: PyTree, steps: Steps) -> tuple[PyTree, PyTree]:
    """The stacks of observations and of successors, by one gather in place of a scan."""
    rank, lane = len(steps.shape), partial(_one_lane, stack)
    lanes = lane if rank == 1 else jax.vmap(lane, (0, 1, 1, 1), 1)
    stacks = lanes(frames, steps.observation, steps.is_first, steps.valid)
    if steps.next_observation is None:
        return stacks, None
    return stacks, mask(steps.valid, _shifted(stacks, steps.next_observation, rank))


def _one_lane(
    stack: FrameStack, frames: PyTree, observation: PyTree, is_first: jax.Array, valid: jax.Array
) -> PyTree:
    """Numbers the frames in the order that they were pushed, from the oldest of `frames`.

    The stack that ends in number `n` holds `n - size + 1` to `n`, but none before its episode's
    first. An invalid row has no number unless it starts an episode, and then its frame is zeros.
    """
    size, pushed = stack.size, valid | is_first
    rows = jnp.arange(size + len(valid), dtype=jnp.int32)
    newest = size - 1 + jnp.cumsum(pushed, dtype=jnp.int32)
    row_of = rows.at[jnp.where(pushed, newest, len(rows))].set(rows[size:], mode="drop")
    first = jax.lax.cummax(jnp.where(is_first, newest, 0))[:, None]
    numbers = newest[:, None] - rows[None, size - 1 :: -1]
    source = row_of[jnp.maximum(numbers, first)]
    stacks = jax.tree.map(lambda *x: jnp.concatenate(x)[source], frames, mask(valid, observation))
    return mask(valid[:, None] & ((numbers >= first) | (stack.pad == "edge")), stacks)
