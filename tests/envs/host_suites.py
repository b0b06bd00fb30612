"""A case for each suite on the host: real environments, and a replay by their own `step`.

A case gives `(env, replay, ends)`. `replay(seed, lane, actions)` plays one lane's actions on a
twin, and yields each row's `(next_observation, reward, terminated, truncated)`.
"""

import os

import jax
import numpy as np

LANES = 2


def _gymnasium_replay(make):
    def replay(seed, lane, actions):
        twin = make()
        twin.reset(seed=seed + lane)
        for action in actions:
            yield (row := twin.step(action)[:4])
            if any(row[2:]):
                twin.reset()

    return replay


def _cartpole():
    import gymnasium

    return gymnasium.make("CartPole-v1", max_episode_steps=18)


def gymnasium_one():
    return _cartpole(), _gymnasium_replay(_cartpole), "terminated truncated"


def gymnasium_list():
    envs = [_cartpole() for _ in range(LANES)]
    return envs, _gymnasium_replay(_cartpole), "terminated truncated"


def gymnasium_vector():
    import gymnasium

    env = gymnasium.vector.SyncVectorEnv([_cartpole] * LANES)
    return env, _gymnasium_replay(_cartpole), "terminated truncated"


def _pool_replay(make, seeded):
    """For lanes that have no twin of their own. All get this lane's actions."""

    def replay(seed, lane, actions):
        twin = make()
        twin.reset(**{"seed": seed} if seeded else {})
        for action in actions:
            row = [x[lane] for x in twin.step(np.full(LANES, action))[:4]]
            yield row
            if any(row[2:]):
                twin.step(np.full(LANES, action))  # The filler.

    return replay


def ale():
    from ale_py.vector_env import AtariVectorEnv

    def make():
        return AtariVectorEnv("breakout", LANES, max_num_frames_per_episode=100, num_threads=1)

    return make(), _pool_replay(make, True), "truncated"


def envpool():
    import envpool

    def make():
        return envpool.make_gymnasium("CartPole-v1", num_envs=LANES, seed=3, max_episode_steps=18)

    return make(), _pool_replay(make, False), "terminated truncated"


def dm_env():
    os.environ.setdefault("MUJOCO_GL", "disable")
    from dm_control import suite

    def make(seed):
        return suite.load("cartpole", "balance", {"time_limit": 0.09, "random": seed})

    def replay(seed, lane, actions):
        twin = make(seed + lane)
        twin.reset()
        for action in actions:
            step = twin.step(action)
            yield step.observation, step.reward, False, step.last()
            if step.last():
                twin.step(action)  # It resets on the step after.

    return [make(0) for _ in range(LANES)], replay, "truncated"


def _pettingzoo(module, stacked):
    def make():
        return module.parallel_env(max_cycles=9)

    def replay(seed, lane, actions):
        twin = make()
        twin.reset(seed=seed + lane)
        names = twin.possible_agents
        for action in actions:
            seen, rewards, *_ = twin.step(
                dict(zip(names, action, strict=True)) if stacked else action
            )
            observation = {
                "observation": np.stack([seen[name] for name in names]) if stacked else seen,
                "active": np.ones(len(names), bool),
                "state": twin.state(),
            }
            yield observation, np.array([rewards[name] for name in names]), False, not twin.agents
            if not twin.agents:
                twin.reset()

    return [make() for _ in range(LANES)], replay, "truncated"


def pettingzoo():
    from mpe2 import simple_spread_v4

    return _pettingzoo(simple_spread_v4, stacked=True)


def pettingzoo_unlike_agents():
    from mpe2 import simple_speaker_listener_v4

    return _pettingzoo(simple_speaker_listener_v4, stacked=False)


def rows_of(tree):
    leaves, structure = jax.tree.flatten(tree)
    return [structure.unflatten(row) for row in zip(*leaves, strict=True)]


CASES = [gymnasium_one, gymnasium_list, gymnasium_vector, ale, envpool, dm_env]
CASES += [pettingzoo, pettingzoo_unlike_agents]
