"""A pickled collector of each suite, in mid-run, with the steps that it went on to give.

To add a release's, run this from the repository's root, as write.py describes:

    PYTHONPATH=<the release's checkout> python -P tests/stored/collectors.py v4

The libraries' own pickles must open too, so the environments are small and mostly defined here.
"""

import functools
import operator
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxagents as ja
from jaxagents import specs

OPTIONS = {"max_episode_steps": 3}


def __getattr__(name):
    """Pickles find the classes here, though their libraries load only when one is wanted."""
    makers = {"Slider": _slider, "Counter": _counter, "Duel": _duel}
    if name not in makers:
        raise AttributeError(name)
    cls = makers[name]()
    cls.__qualname__ = name
    return cls


@functools.cache
def _slider():
    from brax.envs.base import Env, State

    class Slider(Env):
        observation_size, action_size, backend = 1, 1, "none"

        def reset(self, key):
            return State(None, jax.random.uniform(key, (1,)), jnp.zeros(()), jnp.zeros(()))

        def step(self, state, action):
            return state.replace(obs=state.obs + action, reward=action[0])

    return Slider


@functools.cache
def _counter():
    import dm_env

    class Counter(dm_env.Environment):
        def reset(self):
            self.total = 0.0
            return dm_env.restart(self.total)

        def step(self, action):
            self.total += float(action)
            return dm_env.transition(1.0, self.total)

        def observation_spec(self):
            return dm_env.specs.Array((), float)

        def action_spec(self):
            return dm_env.specs.DiscreteArray(3)

    return Counter


@functools.cache
def _duel():
    from gymnasium import spaces
    from pettingzoo import ParallelEnv

    class Duel(ParallelEnv):
        possible_agents = ("left", "right")

        def observation_space(self, agent):
            return spaces.Discrete(99)

        def action_space(self, agent):
            return spaces.Discrete(3)

        def reset(self, seed=None, options=None):
            self.agents, self.totals = list(self.possible_agents), {"left": 0, "right": 1}
            return self.totals, {a: {"action_mask": np.ones(3, np.int8)} for a in self.agents}

        def step(self, actions):
            self.totals = {a: total + actions[a] for a, total in self.totals.items()}
            never = dict.fromkeys(self.agents, False)
            return self.totals, actions, never, never, {}

    return Duel


def reset(key, params):
    return 0.0, 0.0


def step(key, total, action, params):
    return total + action, total + action, action, False, False, {"total": total}


def own():
    actions, info_fn = specs.BoundedTensorSpec((), np.float32, 0, 1), operator.itemgetter("total")
    return ja.envs.Collector(reset, step, 2, action_spec=actions, info_fn=info_fn, **OPTIONS)


def gymnax():
    import gymnax

    return ja.envs.make_collector(gymnax.make("CartPole-v1")[0], 2, action_repeat=2, **OPTIONS)


def brax():
    from brax.envs.wrappers import training

    env = training.EvalWrapper(training.wrap(__getattr__("Slider")(), episode_length=3))
    return ja.envs.make_collector(env, 2)


def craftax():
    from craftax.craftax_env import make_craftax_env_from_name as make

    return ja.envs.make_collector(make("Craftax-Classic-Symbolic-v1", True), 1, **OPTIONS)


def jumanji():
    import jumanji

    return ja.envs.make_collector(jumanji.make("Game2048-v1"), 2, **OPTIONS)


def pgx():
    import pgx

    return ja.envs.make_collector(pgx.make("tic_tac_toe"), 2)


def jaxmarl():
    import jaxmarl

    return ja.envs.make_collector(jaxmarl.make("MPE_simple_speaker_listener_v4"), 2, **OPTIONS)


def dm_env():
    return ja.envs.make_collector([__getattr__("Counter")() for _ in range(2)], **OPTIONS)


def pettingzoo():
    return ja.envs.make_collector([__getattr__("Duel")() for _ in range(2)], **OPTIONS)


def gymnasium():
    """A same-step vector in a wrapper, whose infos are kept."""
    import gymnasium
    from gymnasium.envs.classic_control import CartPoleEnv

    env = gymnasium.vector.SyncVectorEnv([CartPoleEnv] * 2, autoreset_mode="SameStep")
    env = gymnasium.wrappers.vector.DictInfoToList(env)
    return ja.envs.make_collector(env, info_fn=operator.methodcaller("get", "lives", 3))


COMPILED = [own, gymnax, brax, craftax, jumanji, pgx, jaxmarl]
ON_THE_HOST = [dm_env, pettingzoo, gymnasium]


def go_on(collector, state):
    """The next state, and the leaves of its steps. Without a state, it starts afresh."""

    def policy(_, timestep, key):
        lanes = (collector.num_envs,)
        return None, specs.sample_spec_nest(collector.action_spec, key, outer_dims=lanes), None

    state = collector.init(jax.random.key(0)) if state is None else state
    state, _, steps = collector.collect(state, policy, None, 16)
    return state, jax.tree.leaves(jax.device_get(steps))


def write(folder):
    folder.mkdir()
    for make in COMPILED + ON_THE_HOST:
        collector = make()
        state = go_on(collector, None)[0] if make in ON_THE_HOST else None
        run = pickle.dumps((collector, state))
        with (folder / f"{make.__name__}.pickle").open("wb") as file:
            pickle.dump((run, go_on(collector, state)[1]), file)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from tests.stored import collectors  # Under the name that the tests will know it by.

    print("Writing with", ja.__file__)
    collectors.write(Path(__file__).parent / sys.argv[1] / "collectors")
