"""A case for each JAX suite: a real environment, and its steps by that suite's own `step`.

`own(key, env_state, action)` gives one lane's `(observation, reward, terminated, truncated)`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp


class Case(NamedTuple):
    env: Any
    own: Any
    ends: str  # The flags that a random policy must meet.
    options: dict = {}  # noqa: RUF012
    params: Any = None
    limit: int = 10**9  # A time limit that the suite's own step does not know.
    prepare: Any = lambda env_state: env_state


def gymnax():
    import gymnax

    env, params = gymnax.make("CartPole-v1")
    params = params.replace(max_steps_in_episode=18)

    def own(key, state, action):
        _, _, reward, terminated, truncated, info = env.step(key, state, action, params)
        return info["final_observation"], reward, terminated, truncated

    return Case(env, own, "terminated truncated", params=params)


def brax_bare():
    from brax import envs

    env = envs.get_environment("inverted_pendulum", backend="spring")

    def own(key, state, action):
        state = env.step(state, action)
        return state.obs, state.reward, state.done == 1, False

    return Case(env, own, "terminated truncated", {"max_episode_steps": 16}, limit=16)


def brax_created():
    from brax import envs

    options = dict(episode_length=16, backend="spring")
    plain = envs.create("inverted_pendulum", auto_reset=False, **options)

    def own(key, state, action):
        state = plain.step(state, action)
        fell = abs(state.obs[1]) > 0.2
        return state.obs, state.reward, fell, (state.done == 1) & ~fell

    env = envs.create("inverted_pendulum", batch_size=4, **options)
    return Case(env, own, "terminated truncated")


def playground():
    from mujoco_playground import registry

    env = registry.load("CartpoleBalance", config_overrides={"impl": "jax", "episode_length": 7})

    def own(key, state, action):
        state = env.step(state, action)
        return state.obs, state.reward, state.done == 1, False

    return Case(env, own, "truncated", limit=7)


def craftax():
    from craftax.craftax_env import make_craftax_env_from_name as make

    env, plain = (make("Craftax-Classic-Symbolic-v1", auto_reset) for auto_reset in (True, False))
    params = env.default_params.replace(max_timesteps=9)

    def own(key, state, action):
        observation, state, reward, done, _ = plain.step(key, state, action, params)
        dead = state.player_health <= 0
        return observation, reward, dead, done & ~dead

    def doom_one(state):
        return state.replace(player_health=state.player_health.at[1].set(0))

    return Case(env, own, "terminated truncated", params=params, prepare=doom_one)


def jumanji():
    import jumanji
    from jumanji.wrappers import AutoResetWrapper

    env = jumanji.make("Snake-v1", time_limit=9)

    def own(key, state, action):
        timestep = env.step(state, action)[1]
        return timestep.observation, timestep.reward, timestep.last(), False

    return Case(AutoResetWrapper(env), own, "terminated")


def jumanji_agents():
    import jumanji

    env = jumanji.make("LevelBasedForaging-v0", time_limit=9)

    def own(key, state, action):
        state, timestep = env.step(state, action)
        eaten = state.food_items.eaten.all()
        return timestep.observation, timestep.reward, eaten, timestep.last() & ~eaten

    return Case(env, own, "truncated")


def _pgx(name, ends, **options):
    import pgx

    env = pgx.make(name)

    def own(key, state, action):
        state = env.step(state, action, key)
        active = jnp.zeros(env.num_players, bool).at[state.current_player].set(True)
        seen = dict(observation=state.observation, action_mask=state.legal_action_mask)
        return seen | {"active": active.squeeze()}, state.rewards.squeeze(), state.terminated, False

    return Case(env, own, ends, options, limit=options.get("max_episode_steps", 10**9))


def pgx_turns():
    return _pgx("tic_tac_toe", "terminated")


def pgx_two_moves():
    return _pgx("backgammon", "truncated", max_episode_steps=20)


def pgx_one_player():
    return _pgx("2048", "truncated", max_episode_steps=9)


def _by_agent(env, values):
    return jnp.stack([values[agent] for agent in env.agents])


def jaxmarl_wrapped():
    import jaxmarl
    from jaxmarl.wrappers.baselines import LogWrapper

    env = jaxmarl.make("MPE_simple_spread_v3", max_steps=9)

    def own(key, state, action):
        actions = dict(zip(env.agents, action, strict=True))
        seen, _, rewards, dones, _ = env.step_env(key, state.env_state, actions)
        observation = {"observation": _by_agent(env, seen), "active": jnp.ones(3, bool)}
        return observation, _by_agent(env, rewards), False, dones["__all__"]

    return Case(LogWrapper(env), own, "truncated")


def jaxmarl_unlike_agents():
    import jaxmarl

    env = jaxmarl.make("MPE_simple_speaker_listener_v4", max_steps=9)

    def own(key, state, actions):
        seen, _, rewards, dones, _ = env.step_env(key, state, actions)
        observation = {"observation": seen, "active": jnp.ones(2, bool)}
        return observation, _by_agent(env, rewards), False, dones["__all__"]

    return Case(env, own, "truncated")


def jaxmarl_deaths():
    import jaxmarl
    from jaxmarl.environments.smax import map_name_to_scenario

    env = jaxmarl.make("HeuristicEnemySMAX", scenario=map_name_to_scenario("3m"), max_steps=14)

    def own(key, state, action):
        actions = dict(zip(env.agents, action, strict=True))
        seen, state, rewards, dones, _ = env.step_env(key, state, actions)
        observation = {
            "observation": _by_agent(env, seen),
            "active": state.state.unit_alive[:3],
            "action_mask": _by_agent(env, env.get_avail_actions(state)) == 1,
            "state": seen["world_state"],
        }
        beaten = ~state.state.unit_alive.reshape(2, 3).any(1).all()
        return observation, _by_agent(env, rewards), beaten, dones["__all__"] & ~beaten

    return Case(env, own, "terminated truncated")


CASES = [gymnax, brax_bare, brax_created, playground, craftax, jumanji, jumanji_agents]
CASES += [pgx_turns, pgx_two_moves, pgx_one_player]
CASES += [jaxmarl_wrapped, jaxmarl_unlike_agents, jaxmarl_deaths]
