"""JaxMARL, bare or in its wrappers. It has no `env_params`, and no flag for truncation.

So an end is told by the game's family. MPE, Overcooked, STORM and the coin game end only by time.
SMAX is truncated while both teams live. JaxNav and MABrax tell it themselves. Any other end counts
as a termination: for a time limit in a game of your own, use `max_episode_steps`.

As in gymnax, the figures of its log wrappers and the state of your own outlive an episode, and a
wrapper of yours that has state makes resets eager. `CTRolloutManager` is refused, and so is a
wrapper that passes a `reset_state`.
"""

import contextlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents import specs
from jaxagents._core.errors import mistake
from jaxagents._core.rows import where
from jaxagents._core.types import PyTree
from jaxagents.envs.collector import spec_of
from jaxagents.envs.env import Env, Restart, WrappedStep
from jaxagents.envs.suites import brax, common
from jaxagents.envs.suites.agents import ByAgent, one_each
from jaxagents.envs.suites.common import OWN_ENV, is_a, overrides
from jaxagents.specs.conversions import map_space

# These hold their agents in arrays or tuples.
_STORM = ("InTheGrid", "InTheGrid_2p", "InTheMatrix")
_LOGS = ("LogWrapper", "OvercookedV2LogWrapper", "SMAXLogWrapper")


def adapt(env: Any) -> Env:
    *wrappers, core = common.layers(env, "_env", lambda x: is_a(x, "jaxmarl", "MultiAgentEnv"))
    if not is_a(core, "jaxmarl", "MultiAgentEnv"):
        found = type(core).__name__
        raise TypeError(mistake("env", "a MultiAgentEnv in each _env", found, OWN_ENV))
    if any(is_a(x, "jaxmarl", "CTRolloutManager") for x in wrappers):
        fix = "Leave it off: a collector batches by itself. Pad and add ids in a wrapper's step."
        raise TypeError(mistake("env", "wrappers that work in step", "a CTRolloutManager", fix))
    common.refuse_dead_overrides(wrappers, "jaxmarl")
    game = _Match(wrappers, core)
    holders = [type(x).__name__ for x in game.holders if not is_a(x, "jaxmarl", *_LOGS)]
    reset = game.reset
    made = Env(
        reset,
        WrappedStep(game.step, reset if holders else None) if wrappers else game.step,
        game.actions.spec,
        restart=Restart(reset, partial(common.keep_logs, "jaxmarl", holders)),
        observation_spec=spec_of(jax.eval_shape(reset, jax.random.key(0), None)[1])
        | {"observation": game.observations.spec},
        agents=game.agents,
    )
    theirs = [x for x in wrappers if overrides(x, "step", "jaxmarl")]
    common.refuse_hidden_ends(made, theirs, lambda seen: seen | {"active": None})
    return made


class _Match:
    def __init__(self, wrappers: list[Any], core: Any) -> None:
        self._wrappers, self._core = wrappers, core
        env, *_ = stack = self._stack()
        self.agents = tuple(env.agents)
        seen, states = zip(
            *(jax.eval_shape(x.reset, jax.random.key(0)) for x in stack), strict=True
        )
        self.holders = common.with_own_state([*wrappers, core], list(states))
        own = jax.eval_shape(self._by_agent, seen[0])
        self.actions = ByAgent({a: _spec(env.action_space(a)) for a in self.agents})
        self.observations = ByAgent({a: _seen_spec(env, a, own[a]) for a in self.agents})

    def reset(self, key: jax.Array, params: None) -> Any:
        common.refuse_params(params)
        seen, state = self._stack()[0].reset(key)
        return state, self._observe(seen, state, jnp.ones(len(self.agents), bool))

    def step(
        self,
        key: jax.Array,
        state: Any,
        action: PyTree,
        params: None,
        at_limit: Any = None,
        reset_key: Any = None,
    ) -> Any:
        core = self._stack()[-1]
        guarded = common.beneath(core, "jaxmarl", ("MultiAgentEnv",), step=_step_env)

        def step(
            at_limit: Any, key: jax.Array, state: Any, actions: Any, reset_state: Any = None
        ) -> Any:
            _refuse_reset_state(reset_state)
            actions = tuple(actions[a] for a in core.agents) if self._is(*_STORM) else actions
            result = common.bare_step(guarded, "jaxmarl", "reset", key, state, actions)
            *now, rewards, dones, info = result
            if at_limit is not None:
                dones = dones | {"__all__": dones["__all__"] | at_limit}
            if reset_key is not None:
                now = where(dones["__all__"], list(core.reset(reset_key)), now)
            return *now, rewards, dones, info

        wrap = partial(common.rewrapped, wrappers=self._wrappers, inner="_env")
        through = partial(common.step_through, wrap, core, step)
        arguments = key, state, self.actions.split(action)
        if reset_key is not None:  # An end that a wrapper makes must reset the game too.
            ended = through(None, jax.random.clone(key), *arguments[1:])[3]["__all__"]
            at_limit = ended if at_limit is None else at_limit | ended
        seen, state, rewards, dones, info = through(at_limit, *arguments)
        ended = jnp.asarray(dones["__all__"])
        alive = jnp.logical_not(jnp.stack([dones.get(agent, ended) for agent in self.agents]))
        unfinished = self._cut_short(self._state_of(core, state), alive)
        truncated = ended & unfinished.any()
        active = jnp.where(truncated, unfinished, alive)
        active = active if reset_key is None else active | ended
        reward = one_each(jnp.squeeze(rewards[agent]) for agent in self.agents)
        observation = self._observe(seen, state, active)
        return state, observation, reward, ended & ~truncated, truncated, info

    def _stack(self) -> list[Any]:
        """Each layer from the outside in, without the auto-reset that MABrax has inside."""
        if not self._is("MABraxEnv"):
            return [*self._wrappers, self._core]
        core = common.variant(self._core, env=brax.opened(self._core.env))
        outer = common.rewrapped(core, self._wrappers, "_env")
        return common.layers(outer, "_env", lambda x: x is core)

    def _state_of(self, layer: Any, state: Any) -> Any:
        """That layer's own state, inside those of the wrappers round it."""
        if not self.holders:
            return state
        shape: Any = jax.tree.structure(jax.eval_shape(layer.reset, jax.random.key(0))[1])

        def fits(part: Any) -> bool:
            return shape == jax.tree.structure(part)

        return next(filter(fits, jax.tree.leaves(state, fits)))

    def _cut_short(self, state: Any, alive: jax.Array) -> jax.Array:
        """Given that the episode has ended, the agents who would play on if there were time."""
        if self._is("SMAX", "EnemySMAX"):
            units = getattr(state, "state", state).unit_alive
            allies, enemies = jnp.split(units, [self._core.num_allies])
            return alive & allies.any() & enemies.any()
        if self._is("JaxNav"):
            return ~(state.term | state.move_term | state.goal_reached)
        if self._is("MABraxEnv"):
            return jnp.full_like(alive, state.info["truncation"])
        if self._is("SimpleMPE", "Overcooked", "OvercookedV2"):  # A subclass may end sooner.
            return jnp.full_like(alive, state.step >= self._core.max_steps)
        return jnp.full_like(alive, self._is("CoinGame", *_STORM))

    def _by_agent(self, seen: Any) -> Any:
        if isinstance(seen, dict) and seen.keys() >= set(self.agents):
            return seen
        if not self._is(*_STORM):
            due = f"observations in a dict by agent, {self.agents}"
            raise TypeError(mistake("env", due, f"{seen!s:.100}", OWN_ENV))
        if isinstance(seen, dict):
            seen = {"observation": seen["observations"], "inventory": seen["inventory"].T}
        if isinstance(seen, tuple):
            return dict(zip(self.agents, seen, strict=True))
        return {a: jax.tree.map(lambda x, i=i: x[i], seen) for i, a in enumerate(self.agents)}

    def _observe(self, seen: Any, state: Any, active: jax.Array) -> dict[str, Any]:
        seen = self._by_agent(seen)
        if self._is("HanabiEnv"):  # Its players take turns.
            own = self._state_of(self._core, state)
            active &= jnp.arange(len(active)) == own.seat_order[own.cur_player_idx.argmax()]
        observation = {"observation": self.observations.join(seen), "active": one_each(active)}
        if masks := self._masks(state):
            observation["action_mask"] = jax.tree.map(lambda x: x != 0, self.actions.join(masks))
        return observation | ({"state": seen["world_state"]} if "world_state" in seen else {})

    def _masks(self, state: Any) -> Any:
        if not all(map(specs.is_discrete, jax.tree.leaves(self.actions.spec, specs.is_spec))):
            return None
        for layer in self._stack():  # The outermost that has a method of its own.
            for name in ("get_legal_moves", "get_avail_actions"):
                if hasattr(type(layer), name) or name in vars(layer):
                    with contextlib.suppress(NotImplementedError):
                        return getattr(layer, name)(self._state_of(layer, state))
        return None

    def _is(self, *names: str) -> bool:
        return is_a(self._core, "jaxmarl", *names)


def _step_env(env: Any, key: jax.Array, state: Any, actions: Any, reset_state: Any = None) -> Any:
    _refuse_reset_state(reset_state)
    return env.step_env(key, state, actions)


def _refuse_reset_state(reset_state: Any) -> None:
    if reset_state is not None:
        fix = "Give that state in `reset`, or in the `restart` of a ja.envs.Env."
        raise TypeError(mistake("env.step", "no reset_state", "one", fix))


def _seen_spec(env: Any, agent: Any, seen: PyTree) -> PyTree:
    try:
        return spec_of(seen, _spec(env.observation_space(agent)))
    except ValueError:  # STORM declares bounds that its dtype cannot hold.
        return spec_of(seen)


def _spec(space: Any) -> PyTree:
    return map_space(_leaf_spec, space)


def _leaf_spec(_: str, space: Any) -> specs.Spec:
    if hasattr(space, "low"):
        return specs.BoundedTensorSpec(space.shape, space.dtype, space.low, space.high)
    counts = space.n if hasattr(space, "n") else space.num_categories
    return specs.BoundedTensorSpec(space.shape, space.dtype, 0, np.asarray(counts) - 1)
