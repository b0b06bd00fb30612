"""Cutting `Steps` into the episodes that Minari stores, refusing what those cannot hold."""

import operator
from collections.abc import Iterator
from typing import Any

import chex
import jax
import numpy as np

from jaxagents._core.errors import mistake
from jaxagents._core.runs import preceding
from jaxagents.data.minari.spaces import cast_real, map_space
from jaxagents.history.fields import Fields, continues, mark_interrupted_ends, reward_shape_of
from jaxagents.history.steps import Steps, checked_steps, fields_of
from jaxagents.specs.bounds import within
from jaxagents.specs.conversions import from_gymnasium


class Runs:
    """The runs of `[T]` or `[T, B]` steps, lane after lane, on the host."""

    def __init__(self, steps: Steps) -> None:
        fields = fields_of(checked_steps(steps))
        if further := reward_shape_of(fields):
            fix = "Minari stores no more. Pick or sum: steps.replace(reward=steps.reward[..., 0])."
            found = f"rewards of shape {further}"
            raise ValueError(mistake("steps.reward", "one number a step", found, fix))
        if fields["next_observation"] is None:
            fix = (
                "Minari stores each episode's final observation. If that is unknown, "
                "steps.with_successors() puts zeros after a termination and drops other last rows."
            )
            raise ValueError(mistake("steps", "a next_observation", None, fix))
        for name in ("extras", "info"):
            if jax.tree.leaves(fields[name]):
                fix = f"Move it into the observation, or drop it: steps.replace({name}=None)."
                found = "arrays that would be lost"
                raise ValueError(mistake(f"steps.{name}", None, found, fix))
        self.reward_dtype = np.dtype(np.float32 if fields["reward"].dtype == np.float32 else float)
        self._has_lanes = fields["reward"].ndim == 2
        fields = jax.device_get(fields)
        if not self._has_lanes:
            fields = jax.tree.map(lambda x: x[:, None], fields)
        self._fields = mark_interrupted_ends(fields)
        valid, goes_on = fields["valid"], continues(fields)
        self._lanes, self._starts = np.nonzero((valid & ~preceding(goes_on, False)).T)
        ends = np.nonzero((valid & ~goes_on).T)[1] + 1
        chex.assert_equal_shape([self._starts, ends])
        self.lengths = ends - self._starts
        if not len(self.lengths):
            raise ValueError(mistake("steps", "at least one valid row", "none"))

    def subject(self, number: int) -> str:
        """A run as errors name it: by the id that it would get, and by where it lies."""
        lane = f" of lane {self._lanes[number]}" * self._has_lanes
        return f"episode {number} (from row {self._starts[number]}{lane})"

    def episodes(self, observation_space: Any, action_space: Any) -> Iterator[Fields]:
        """Each run as the arguments of Minari's `EpisodeBuffer`, in the dtypes of the spaces."""
        observation_spec, action_spec = map(from_gymnasium, (observation_space, action_space))
        for number, (lane, start) in enumerate(zip(self._lanes, self._starts, strict=True)):
            rows = slice(start, start + self.lengths[number])
            run = jax.tree.map(operator.itemgetter((rows, lane)), self._fields)
            name = self.subject(number)
            observations = observation_spec, run["observation"], run["next_observation"]
            actions = action_spec, run["action"]
            reward = cast_real(run["reward"], self.reward_dtype, f"{name}: reward", "Rescale it.")
            yield {
                "id": number,
                "observations": map_space(
                    _with_final, observation_space, f"{name}: observation", *observations
                ),
                "actions": map_space(_in_space, action_space, f"{name}: action", *actions),
                "rewards": reward,
                "terminations": run["terminated"],
                "truncations": run["truncated"],
                "infos": {},
            }


def _in_space(path: str, space: Any, spec: Any, rows: Any) -> np.ndarray:
    fix = "Pass the spec that describes these steps."
    if not isinstance(rows, np.ndarray) or rows.shape[1:] != space.shape:
        found = rows.shape[1:] if isinstance(rows, np.ndarray) else type(rows).__name__
        raise ValueError(mistake(path, f"rows of shape {space.shape}", found, fix))
    rows = cast_real(rows, space.dtype, path, fix)
    # Floats are not held to their bounds, which unclipped actions and many environments exceed.
    if rows.dtype.kind in "iu" and not (inside := within(spec, rows, path)).all():
        raise ValueError(mistake(path, f"values in {space}", rows[~inside][0], fix))
    return rows


def _with_final(path: str, space: Any, spec: Any, observation: Any, successor: Any) -> np.ndarray:
    """A run's `T` observations and its final one. Every other successor must be the next row."""
    observation, successor = (_in_space(path, space, spec, x) for x in (observation, successor))
    due, given = observation[1:], successor[:-1]
    differs = (due != given) & ((due == due) | (given == given))  # Two NaNs agree.
    if differs.any():
        expected = f"step {np.nonzero(differs)[0][0]}'s next_observation to be the next row"
        found = f"{given[differs][0]} against {due[differs][0]}"
        fix = "Minari stores each observation once. If an episode ends there, mark it truncated."
        raise ValueError(mistake(path, expected, found, fix))
    return np.concatenate([observation, successor[-1:]])
