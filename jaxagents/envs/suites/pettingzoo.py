"""PettingZoo's parallel API, whose dicts hold only the agents that are there."""

from typing import Any

import numpy as np

from jaxagents import specs
from jaxagents._core.errors import mistake
from jaxagents._core.types import PyTree
from jaxagents.envs.collector import spec_of
from jaxagents.envs.host_env import Layout
from jaxagents.envs.suites.agents import ByAgent, one_each


class Single:
    """A `SingleEnv`. Its info holds each agent's own, and their flags in the reward's order."""

    def __init__(self, env: Any) -> None:
        self._env, self.part, self.agents = env, env.unwrapped, tuple(env.possible_agents)
        infos = env.reset()[1]
        given = {a: specs.from_gymnasium(env.observation_space(a)) for a in self.agents}
        # PettingZoo has two places for a mask: beside the observation, and in the info.
        self._beside = all(
            isinstance(spec, dict) and spec.keys() == {"observation", "action_mask"}
            for spec in given.values()
        )
        if self._beside:
            given = {agent: spec["observation"] for agent, spec in given.items()}
        self._seen = ByAgent(given)
        self._actions = ByAgent({a: specs.from_gymnasium(env.action_space(a)) for a in given})
        self._layouts = {a: Layout(spec, None, f"observation[{a!r}]") for a, spec in given.items()}
        self._blanks = {a: specs.clip(s, specs.zero_spec_nest(s)) for a, s in given.items()}
        self._blanks = {a: self._plain(a, blank) for a, blank in self._blanks.items()}

        self.action_spec = self._actions.spec
        active = specs.TensorSpec(one_each(np.ones(len(given))).shape, bool)
        self.observation_spec = {"observation": self._seen.spec, "active": active}
        self._all_legal = {}
        if self._beside or any("action_mask" in infos.get(agent, ()) for agent in env.agents):
            self._all_legal = {a: np.ones(env.action_space(a).n, bool) for a in self.agents}
            masks = self._actions.join(self._all_legal)
            self.observation_spec["action_mask"] = spec_of(masks)
        if hasattr(env, "state_space"):
            self.observation_spec["state"] = specs.from_gymnasium(env.state_space)

    def reset(self, seed: int | None) -> tuple[PyTree, Any]:
        seen, infos = self._env.reset(seed=seed)
        self._playing = set(self._env.agents)
        return self._observe(seen, infos, self._playing), self._info(infos, (), ())

    def step(self, action: PyTree) -> tuple[PyTree, Any, bool, bool, Any]:
        actions = {a: x for a, x in self._actions.split(action).items() if a in self._playing}
        seen, rewards, *flags, infos = self._env.step(actions)
        dead, cut = ({agent for agent, flag in each.items() if flag} for each in flags)
        self._playing = set(self._env.agents) - dead - cut
        ended, survivors = not self._playing, (cut - dead) & actions.keys()
        # Those who were cut short stay active in the final observation, which has a value for them.
        observation = self._observe(seen, infos, survivors if ended else self._playing)
        reward = one_each(rewards.get(agent, 0.0) for agent in self.agents)
        terminated, truncated = ended and not survivors, ended and bool(cut & actions.keys())
        return observation, reward, terminated, truncated, self._info(infos, dead, cut)

    def _observe(self, seen: Any, infos: Any, active: set[Any]) -> dict[str, Any]:
        if strangers := active - set(self.agents):
            raise ValueError(mistake("env.agents", "only possible_agents", strangers))
        own = dict(self._blanks)
        for agent in seen.keys() & self.agents | active:
            given = seen[agent]["observation"] if self._beside else seen[agent]
            own[agent] = self._plain(agent, given)
        observation = {
            "observation": self._seen.join(own),
            "active": one_each(agent in active for agent in self.agents),
        }
        if self._all_legal:  # With no legal action, an absent agent's softmax would be NaN.
            holders = seen if self._beside else infos
            masks = {a: np.asarray(holders[a]["action_mask"], bool) for a in self._playing}
            observation["action_mask"] = self._actions.join(self._all_legal | masks)
        if "state" in self.observation_spec:
            observation["state"] = self._env.state()
        return observation

    def _plain(self, agent: Any, observation: PyTree) -> PyTree:
        """The same in its spec's containers and dtypes, so that all agents' can be stacked."""
        return self._layouts[agent].nest(self._layouts[agent].leaves(observation))

    def _info(self, infos: Any, dead: Any, cut: Any) -> dict[Any, Any]:
        flags = {"terminated": dead, "truncated": cut}
        own = {name: one_each(a in who for a in self.agents) for name, who in flags.items()}
        return {agent: {} for agent in self.agents} | dict(infos) | own
