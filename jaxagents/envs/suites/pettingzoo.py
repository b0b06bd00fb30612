"""PettingZoo's parallel API, whose dicts hold only the agents that are there.

- Any ids will do. In a dict by agent, ids that cannot be sorted become strings.
- An absent agent has an observation of zeros, clipped to its space.
- The info holds each agent's own under its id, and all agents' `"terminated"` and `"truncated"`.
  After a truncation, the survivors are still `"active"` in `next_observation`, with their masks.
- Masks are read from beside the observation or from the info, where the reset must give at least
  one. A compound action's mask keeps its tuples and dicts, and a `MultiBinary`'s has two flags a
  bit. An agent that is not active, or has no mask, may do anything.
- Through `turn_based_aec_to_parallel`, the mover alone is `"active"`.
- `action_repeat` goes on when an agent leaves, and stops when one joins. It is refused for games
  with turns or masks, where a repeated move may be illegal.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxagents import specs
from jaxagents._core.errors import mistake
from jaxagents._core.flags import as_flags
from jaxagents._core.types import PyTree
from jaxagents.envs.host.env import SingleEnv, all_layers
from jaxagents.envs.host.results import Layout, Result, as_numpy, returned, snapshot
from jaxagents.envs.suites.agents import ByAgent, one_each
from jaxagents.envs.suites.common import is_a


class Single(SingleEnv):
    """One game. Its info holds each agent's own, and their flags in the reward's order."""

    def __init__(self, env: Any, repeat: int) -> None:
        self.env, self.part, self.agents = env, env.unwrapped, tuple(env.possible_agents)
        self.repeat, self._turns = repeat, turns_of(env)
        infos = returned(env.reset(), "reset")[1]
        given = {a: specs.from_gymnasium(env.observation_space(a)) for a in self.agents}
        # PettingZoo has two places for a mask: beside the observation, and in the info.
        self._beside = {a for a, x in given.items() if isinstance(x, dict) and "action_mask" in x}
        self._split = {a for a in self._beside if given[a].keys() == {"observation", "action_mask"}}
        masks = {a: specs.zero_spec_nest(given[a]["action_mask"]) for a in self._beside}
        masks = {a: mask for a in self.agents if (mask := _mask_in(infos, a)) is not None} | masks
        given |= {agent: given[agent]["observation"] for agent in self._split}
        self._seen = ByAgent(given)
        self._actions = ByAgent({a: specs.from_gymnasium(env.action_space(a)) for a in given})
        self._layouts = {a: Layout(spec, None, f"observation[{a!r}]") for a, spec in given.items()}
        self._blanks = {a: specs.clip(s, specs.zero_spec_nest(s)) for a, s in given.items()}
        self._blanks = {a: self._plain(a, blank) for a, blank in self._blanks.items()}

        self.action_spec = self._actions.spec
        active = specs.TensorSpec(one_each(np.ones(len(given))).shape, bool)
        self.observation_spec = {"observation": self._seen.spec, "active": active}
        self._all_legal = {a: self._allowing_all(a, masks) for a in self.agents if masks}
        if masks:
            self.observation_spec["action_mask"] = jax.tree.map(
                lambda x: specs.TensorSpec(x.shape, bool), self._actions.join(self._all_legal)
            )
        if hasattr(env, "state_space"):
            self.observation_spec["state"] = specs.from_gymnasium(env.state_space)
        if repeat > 1 and (masks or self._turns is not None):
            due = "None for a game with turns or action masks"
            fix = "A repeated move may be illegal, or another's. Repeat in a wrapper of your own."
            raise ValueError(mistake("action_repeat", due, repeat, fix))

    @property
    def declares_reward_axes(self) -> bool:
        return any(hasattr(layer, "reward_space") for layer in all_layers(self.env))

    def reset(self, seed: int | None) -> tuple[PyTree, Any]:
        seen, infos = returned(self.env.reset(seed=seed), "reset")
        self._playing = set(self.env.agents)
        return self._observe(seen, infos, self._playing), self._info(infos, (), ())

    def step(self, action: PyTree) -> Result:
        chosen = self._actions.split(action)
        # Each agent's latest results, so that those of one who leaves within a repeat are kept.
        seen, infos, totals = dict[Any, Any](), dict[Any, Any](), dict[Any, Any]()
        dead, timed_out = set[Any](), set[Any]()
        for left in reversed(range(self.repeat)):
            actions = {agent: x for agent, x in chosen.items() if agent in self._playing}
            acting = set(actions)
            results = returned(self.env.step(snapshot(actions) if left else actions), "step")
            now, rewards, terminated, truncated, told = snapshot(results) if left else results
            seen.update(now)
            infos.update(told)
            for agent in rewards.keys() & chosen.keys():
                totals[agent] = totals.get(agent, 0.0) + as_numpy(rewards[agent]).astype(float)
            died, stopped = _flagged(terminated, "terminated"), _flagged(truncated, "truncated")
            dead, timed_out = dead | died, timed_out | stopped
            self._playing = set(self.env.agents) - died - stopped
            if not self._playing or self._playing - acting:  # A newcomer has chosen no action.
                break
        ended, survivors = not self._playing, (stopped - died) & acting
        # Those who were cut short stay active in the final observation, which has a value for them.
        observation = self._observe(seen, infos, survivors if ended else self._playing)
        nothing = np.zeros_like(next(iter(totals.values()), 0.0))
        reward = one_each(totals.get(agent, nothing) for agent in self.agents)
        terminated, truncated = ended and not survivors, ended and bool(stopped & acting)
        return observation, reward, terminated, truncated, self._info(infos, dead, timed_out)

    def _observe(self, seen: Any, infos: Any, active: set[Any]) -> dict[str, Any]:
        if strangers := active - set(self.agents):
            raise ValueError(mistake("env.agents", "only possible_agents", strangers))
        if self._turns is not None:
            active = active & {self._turns.agent_selection} or active
        if unseen := active - seen.keys():
            raise ValueError(mistake("observations", "one for each agent", f"none for {unseen}"))
        own = dict(self._blanks)
        for agent in seen.keys() & self.agents:
            given = seen[agent]["observation"] if agent in self._split else seen[agent]
            own[agent] = self._plain(agent, given)
        observation = {
            "observation": self._seen.join(own),
            "active": one_each(agent in active for agent in self.agents),
        }
        masks = self._masks(seen, infos, active)
        if self._all_legal:  # With no legal action, an absent agent's softmax would be NaN.
            observation["action_mask"] = self._actions.join(self._all_legal | masks)
        if "state" in self.observation_spec:
            observation["state"] = self.env.state()
        return observation

    def _masks(self, seen: Any, infos: Any, active: set[Any]) -> dict[Any, PyTree]:
        """The masks of the `active` agents that have one."""
        masks = {}
        for agent in active:
            if (mask := _mask_in(seen if agent in self._beside else infos, agent)) is None:
                continue
            mask, due = _as_mask(mask, self._spaces[agent]), self._all_legal.get(agent)
            if _shapes(mask) != _shapes(due):
                fix = (
                    "Give a mask of the same shapes from the reset on, in its info or observation."
                )
                name = f"the action_mask of {agent!r}"
                raise ValueError(mistake(name, f"shapes {_shapes(due)}", _shapes(mask), fix))
            # A game that is over may allow nothing.
            if self._playing or all(leaf.any() for leaf in jax.tree.leaves(mask)):
                masks[agent] = mask
        return masks

    def _allowing_all(self, agent: Any, masks: dict[Any, Any]) -> PyTree:
        """In the form of the agent's own mask, or else of one for the same actions."""
        alike = (a for a in masks if self._actions.specs[a] == self._actions.specs[agent])
        for model in (agent, *alike):
            if model in masks:
                return jax.tree.map(np.ones_like, _as_mask(masks[model], self._spaces[agent]))
        return _all_of(self._spaces[agent])

    @cached_property
    def _spaces(self) -> dict[Any, Any]:
        return {agent: self.env.action_space(agent) for agent in self.agents}

    def _plain(self, agent: Any, observation: PyTree) -> PyTree:
        """The same in its spec's containers and dtypes, so that all agents' can be stacked."""
        return self._layouts[agent].nest(self._layouts[agent].leaves(observation))

    def _info(self, infos: Any, dead: Any, timed_out: Any) -> dict[Any, Any]:
        flags = {"terminated": dead, "truncated": timed_out}
        own = {name: one_each(a in who for a in self.agents) for name, who in flags.items()}
        return {agent: {} for agent in self.agents} | dict(infos) | own


def turns_of(env: Any) -> Any:
    """The game inside a turn-based conversion, which takes only the mover's action; else None."""
    for layer in all_layers(env):
        if is_a(layer, "pettingzoo", "turn_based_aec_to_parallel_wrapper"):
            return layer.aec_env
    return None


def _flagged(flags: Mapping[Any, Any], name: str) -> set[Any]:
    checked = (
        (agent, flag if isinstance(flag, bool | np.bool_) else as_flags(flag, f"{name}[{agent!r}]"))
        for agent, flag in flags.items()
    )
    return {agent for agent, flag in checked if flag}


def _mask_in(holders: Mapping[Any, Any], agent: Any) -> Any:
    own = holders.get(agent)
    return own.get("action_mask") if own else None


def _as_mask(mask: Any, space: Any) -> PyTree:
    """Arrays of booleans, in the tuples and dicts of a compound action's mask."""
    if mask is not None and is_a(space, "gymnasium", "MultiBinary"):
        # Gymnasium's mask holds the value that a bit must take, or 2 if it is free.
        return np.stack([np.not_equal(mask, 1), np.not_equal(mask, 0)], -1)
    if isinstance(mask, np.ndarray):
        return mask.astype(bool)
    if isinstance(mask, Mapping):
        return {name: _as_mask(part, space[name]) for name, part in mask.items()}
    if isinstance(mask, list | tuple) and not all(map(np.isscalar, mask)):
        return tuple(_as_mask(part, space[i]) for i, part in enumerate(mask))
    return None if mask is None else np.asarray(mask, bool)


def _shapes(mask: PyTree) -> PyTree:
    return list(mask.shape) if isinstance(mask, np.ndarray) else jax.tree.map(_shapes, mask)


def _all_of(space: Any) -> PyTree:
    """The mask that allows everything, in the form that `_as_mask` gives."""
    if is_a(space, "gymnasium", "Discrete", "MultiBinary"):
        return np.ones((*space.shape, 2) if space.shape else space.n, bool)
    if is_a(space, "gymnasium", "MultiDiscrete", "Tuple"):
        return tuple(_all_of(space[i]) for i in range(len(space)))
    if is_a(space, "gymnasium", "Dict"):
        return {name: _all_of(part) for name, part in space.items()}
    return None
