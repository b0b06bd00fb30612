"""One scripted environment, in each library's form.

Episode `e` shows `10e`, `10e + 1` and so on, and lasts as many steps as the lane's action says.
Odd episodes terminate and even ones are truncated. The reward is the next observation.
"""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxagents import specs

ACTION_SPEC = specs.BoundedTensorSpec((), np.int32, 0, 9)


def gymnasium_env():
    gymnasium = pytest.importorskip("gymnasium")

    class Scripted(gymnasium.Env):
        observation_space = gymnasium.spaces.Dict({"x": gymnasium.spaces.Box(0, 1e6, (1,))})
        action_space = gymnasium.spaces.Discrete(10)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.x = 10 if seed is not None else self.x // 10 * 10 + 10
            return {"x": np.float32([self.x])}, {}

        def step(self, action):
            self.x += 1
            end, odd = self.x % 10 >= action, self.x // 10 % 2 == 1
            return (
                {"x": np.float32([self.x])},
                float(self.x),
                end and odd,
                end and not odd,
                {"twice": 2 * self.x},
            )

    return Scripted()


# A JAX reset remembers nothing, so there the script repeats episode 1, and `params` picks the flag.
def reset(key, params):
    return 10, {"x": jnp.array([10])}


def step(key, x, action, terminates):
    x, end = jnp.asarray(x, float) + 1, (jnp.asarray(x, action.dtype) + 1) % 10 >= action
    return x, {"x": x[None]}, x, end & terminates, end & ~jnp.asarray(terminates), {"twice": 2 * x}


def gymnax_env():
    from gymnax.environments import environment, spaces

    class Env(environment.Environment):
        default_params = True

        def reset_env(self, key, params):
            return {"x": jnp.array([10.0])}, (jnp.array(10.0), jnp.array(False))

        def step_env(self, key, state, action, params):
            x, observation, reward, terminated, truncated, info = step(
                key, state[0], action, params
            )
            return observation, (x, truncated), reward, terminated, info

        def is_truncated(self, state, params):
            return state[1]

        def action_space(self, params):
            return spaces.Discrete(10)

        def observation_space(self, params):
            return spaces.Dict({"x": spaces.Box(0, 1e6, (1,))})

    return Env()
