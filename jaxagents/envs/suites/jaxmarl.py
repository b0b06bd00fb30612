"""JaxMARL, bare or in its wrappers. It has no `env_params`, and no flag for truncation."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents import specs
from jaxagents._core.errors import mistake
from jaxagents._core.types import PyTree
from jaxagents.envs.collector import Collector, spec_of
from jaxagents.envs.suites.agents import ByAgent, one_each
from jaxagents.envs.suites.common import clone, collector, is_a, layers, refuse_params, rewrapped

_END_BY_TIME_ALONE = ("SimpleMPE", "Overcooked", "OvercookedV2", "CoinGame", "InTheGrid_2p")


def make(env: Any, num_envs: int | None, **options: Any) -> Collector:
    game = _Game(env)
    options.setdefault("action_spec", game.actions.spec)
    seen = jax.eval_shape(game.reset, jax.random.key(0), None)[1]
    declared = spec_of(seen) | {"observation": game.observations.spec}
    return collector(
        game.reset, game.step, num_envs, options, observation_spec=declared, agents=game.agents
    )


class _Game:
    def __init__(self, env: Any) -> None:
        wrappers = [x for x in layers(env, "_env") if is_a(x, "jaxmarl", "JaxMARLWrapper")]
        self._base = base = wrappers[-1]._env if wrappers else env
        if self._is("MABraxEnv") and base.auto_reset:
            fix = "Its own loses the final observation: make it with auto_reset=False."
            raise ValueError(mistake("env", "no auto-reset", "auto_reset=True", fix))
        # Wrappers call `step`, so give them one that does not reset.
        bare = clone(base)
        bare.step = base.step_env
        self._env, self.agents = rewrapped(bare, wrappers, "_env"), tuple(env.agents)
        seen = jax.eval_shape(env.reset, jax.random.key(0))[0]
        if not (isinstance(seen, dict) and seen.keys() >= set(self.agents)):
            expected = f"observations in a dict by agent, {self.agents}"
            fix = "Pass its reset and step_env to ja.envs.Collector."
            raise TypeError(mistake("env", expected, f"{seen!s:.100}", fix))
        self.actions = ByAgent({a: _spec(env.action_space(a)) for a in self.agents})
        self.observations = ByAgent(
            {a: spec_of(seen[a], _spec(env.observation_space(a))) for a in self.agents}
        )

    def reset(self, key: jax.Array, params: None) -> Any:
        refuse_params(params)
        seen, state = self._env.reset(key)
        return state, self._observe(seen, state, jnp.ones(len(self.agents), bool))

    def step(self, key: jax.Array, state: Any, action: PyTree, params: None) -> Any:
        seen, state, rewards, dones, info = self._env.step(key, state, self.actions.split(action))
        alive = jnp.logical_not(jnp.stack([dones[agent] for agent in self.agents]))
        ended, cut = dones["__all__"], self._cut_short(_own(state), alive, info)
        truncated = ended & cut.any()
        observation = self._observe(seen, state, jnp.where(truncated, cut, alive))
        reward = one_each(jnp.squeeze(rewards[agent]) for agent in self.agents)
        return state, observation, reward, ended & ~truncated, truncated, info

    def _cut_short(self, state: Any, alive: jax.Array, info: Any) -> jax.Array:
        """Given that the episode has ended, the agents who would play on if there were time."""
        if self._is("SMAX", "EnemySMAX"):
            units = getattr(state, "state", state).unit_alive
            allies, enemies = jnp.split(units, [self._base.num_allies])
            return alive & allies.any() & enemies.any()
        if self._is("JaxNav"):
            return ~(state.term | state.move_term | state.goal_reached)
        if self._is("MABraxEnv"):
            return jnp.full_like(alive, info["truncation"])
        return jnp.full_like(alive, self._is(*_END_BY_TIME_ALONE))

    def _observe(self, seen: Any, state: Any, active: jax.Array) -> dict[str, Any]:
        state = _own(state)
        if self._is("HanabiEnv"):  # Its players take turns.
            active &= jnp.arange(len(active)) == state.seat_order[state.cur_player_idx.argmax()]
        observation = {"observation": self.observations.join(seen), "active": one_each(active)}
        if masks := self._masks(state):
            observation["action_mask"] = jax.tree.map(lambda x: x != 0, self.actions.join(masks))
        return observation | ({"state": seen["world_state"]} if "world_state" in seen else {})

    def _masks(self, state: Any) -> Any:
        if not all(map(specs.is_discrete, jax.tree.leaves(self.actions.spec, specs.is_spec))):
            return None
        try:
            return getattr(self._base, "get_legal_moves", self._base.get_avail_actions)(state)
        except NotImplementedError:
            return None

    def _is(self, *names: str) -> bool:
        return is_a(self._base, "jaxmarl", *names)


def _own(state: Any) -> Any:
    """The environment's state, inside those of any wrappers."""
    return _own(state.env_state) if hasattr(state, "env_state") else state


def _spec(space: Any) -> PyTree:
    parts = getattr(space, "spaces", space)
    if isinstance(parts, Mapping):
        return {key: _spec(part) for key, part in parts.items()}
    if isinstance(parts, Sequence):
        return tuple(map(_spec, parts))
    if hasattr(space, "low"):
        return specs.BoundedTensorSpec(space.shape, space.dtype, space.low, space.high)
    counts = space.n if hasattr(space, "n") else space.num_categories
    return specs.BoundedTensorSpec(space.shape, space.dtype, 0, np.asarray(counts) - 1)
