"""What the host loop needs of an environment, and a list of single ones in that form."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jaxagents._core.errors import mistake, static_int
from jaxagents._core.types import PyTree
from jaxagents.envs.host.results import (
    Layout,
    Leaves,
    Result,
    as_numpy,
    end_flags,
    returned,
    snapshot,
)

Infos = Callable[[int], Any]  # Gives one lane's info, which is seldom wanted.


def refuse_drawing(env: "HostEnv") -> None:
    """On another thread, a window may crash the process, and MuJoCo draws blank pictures."""
    has_pictures = any(len(shape) > 3 for shape in env.observations.shapes)
    for each in env.given:
        mode, core = getattr(each, "render_mode", None), all_layers(each)[-1]
        has_camera = has_pictures and hasattr(core, "physics")  # As in dm_control.
        if has_camera or mode == "human" or (mode and hasattr(core, "mujoco_renderer")):
            due = "an environment that XLA's threads can step"
            found = "one that observes through a camera" if has_camera else f"render_mode={mode!r}"
            fix = "It draws only on its own thread. Leave that out, or call collect outside jit."
            raise ValueError(mistake("collect", due, found, fix))


def require_separate(parts: list[Any]) -> None:
    if len(set(map(id, parts))) < len(parts):
        fix = "Make each anew: [make() for _ in range(n)], or [make] * n for a vector."
        raise ValueError(mistake("env", "a list of separate environments", "one twice", fix))


def all_layers(env: Any) -> list[Any]:
    """An environment's wrappers of any suite, from the outside in, and then the environment."""
    for name in ("env", "_env", "_environment", "aec_env"):
        # Not `getattr`, which a wrapper may forward; nor `vars`, which slows its every step.
        with contextlib.suppress(AttributeError):
            inner = object.__getattribute__(env, name)
            if hasattr(inner, "step") and inner is not env:
                return [env, *all_layers(inner)]
    return [env]


class HostEnv(Protocol):
    """Lanes that restart by themselves. Observations are leaves, which the loop copies at once."""

    num_envs: int
    agents: tuple[str, ...]
    observation_spec: PyTree
    action_spec: PyTree
    observations: Layout
    actions: Layout
    has_filler: bool  # A lane restarts in a step of its own, after the one that ended it.
    parts: list[Any]  # The objects that hold its state.

    @property
    def declares_reward_axes(self) -> bool:
        """Whether some layer says that a reward is more than one number."""

    @property
    def given(self) -> list[Any]:
        """The user's environments that run in this process."""

    def filler(self, expected: np.ndarray, *ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the last step was filler, which `expected` forecast, and the next forecast."""

    def reset(self, seed: int) -> tuple[Leaves, Infos]: ...

    def step(self, action: PyTree) -> tuple[Leaves, Leaves, Any, Any, Any, Infos]:
        """`(observation to go on from, successor, reward, terminated, truncated, infos)`."""


class SingleEnv(abc.ABC):
    """One lane, with Gymnasium's results."""

    observation_spec: PyTree
    action_spec: PyTree
    agents: tuple[str, ...] = ()
    repeat: int  # How many of its own steps one action lasts.
    env: Any  # As the user gave it.
    part: Any  # The object that holds its state.

    @abc.abstractmethod
    def reset(self, seed: int | None) -> tuple[PyTree, Any]: ...

    def step(self, action: PyTree) -> Result:
        if self.repeat == 1:
            return returned(self.env.step(action), "step")
        return repeated(self.env.step, self.repeat, action)

    @property
    @abc.abstractmethod
    def declares_reward_axes(self) -> bool: ...

    def final_observation(self, info: Any) -> PyTree:
        """What an episode ended on, if the step with this `info` has reset by itself; else None."""
        return None


def repeated(step: Callable[[PyTree], Result], times: int, action: PyTree) -> Result:
    """Steps up to `times` or to the first end, and gives the last result with the rewards' sum."""
    total = 0.0
    for _ in range(times):
        # A copy each time, since a step may change its action in place.
        observation, reward, terminated, truncated, info = returned(step(snapshot(action)), "step")
        total = total + as_numpy(reward).astype(float)
        if any(as_numpy(flag).any() for flag in (terminated, truncated)):
            break
    return observation, total, terminated, truncated, info


class EnvList:
    """A `HostEnv` that steps single ones in turn, and resets each in the step that ends it."""

    has_filler = False
    watch: Callable[[], None] | None = None  # Called once all lanes have stepped, before any reset.

    def __init__(self, envs: Sequence[SingleEnv], max_episode_steps: int | None = None) -> None:
        self._envs, self.num_envs, self.parts = envs, len(envs), [env.part for env in envs]
        require_separate(self.parts)
        self.observation_spec, self.action_spec = envs[0].observation_spec, envs[0].action_spec
        self.agents = envs[0].agents
        for lane, env in enumerate(envs):
            for name in ("agents", "observation_spec", "action_spec"):
                if getattr(env, name) != getattr(self, name):
                    due = f"{getattr(self, name)}, like env[0]"
                    raise ValueError(mistake(f"env[{lane}]'s {name}", due, getattr(env, name)))
        self.observations = Layout(self.observation_spec, len(envs), "observation")
        self.actions = Layout(self.action_spec, len(envs), "action")
        self._limit = np.inf
        if max_episode_steps is not None:
            self._limit = static_int(max_episode_steps, "max_episode_steps", 1, any_size=True)

    @property
    def given(self) -> list[Any]:
        """Each lane's environment, as the user gave it."""
        return [single.env for single in self._envs]

    @property
    def declares_reward_axes(self) -> bool:
        return any(env.declares_reward_axes for env in self._envs)

    def filler(self, expected: np.ndarray, *ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return expected, expected

    def reset(self, seed: int) -> tuple[Leaves, Infos]:
        results = [env.reset(seed + lane) for lane, env in enumerate(self._envs)]
        self._elapsed = np.zeros(self.num_envs, int)
        return self.observations.stacked([x for x, _ in results]), lambda lane: results[lane][1]

    def step(self, action: PyTree) -> tuple[Leaves, Leaves, Any, Any, Any, Infos]:
        own = map(self.actions.nest, zip(*jax.tree.leaves(action), strict=True))
        results = [env.step(action) for env, action in zip(self._envs, own, strict=True)]
        seen, reward, terminated, truncated, infos = map(list, zip(*results, strict=True))
        died, stopped = end_flags(terminated, truncated, self.num_envs)
        ended = (died | stopped).nonzero()[0].tolist()
        for lane in ended:
            if (final := self._envs[lane].final_observation(infos[lane])) is not None:
                if self.watch:
                    due, found = "an environment that stays where it ended", "one that resets"
                    fix = "Pass the environment that it wraps, without the automatic reset."
                    raise ValueError(mistake("record", due, found, fix))
                seen[lane] = final
        # Only now, since an environment that this limit ends has not reset by itself.
        if self._limit < np.inf:
            self._elapsed += 1
            stopped = stopped | (self._elapsed >= self._limit)
            ended = (died | stopped).nonzero()[0].tolist()
        observation = successor = self.observations.stacked(seen)
        if self.watch:
            self.watch()
        for lane in ended:
            reward[lane], infos[lane] = snapshot(reward[lane]), snapshot(infos[lane])
            seen[lane], self._elapsed[lane] = self._envs[lane].reset(None)[0], 0
        if ended:
            observation = self.observations.stacked(seen)
        return observation, successor, reward, died, stopped, infos.__getitem__
