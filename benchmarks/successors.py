"""`successor_values` on a rollout of MinAtar's Breakout, beside the critic on every successor."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxagents as ja
from benchmarks.timing import race, report, seconds
from examples import pqn


def critic(params, observation):
    return pqn.q_values(params, observation).max(-1)


def everywhere(params, observations):
    return critic(params, ja.flatten_batch(observations, 2)[0]).reshape(observations.shape[:2])


@jax.jit
def ours(params, steps):
    return ja.successor_values(lambda x: critic(params, x), steps, steps.extras)


@jax.jit
def on_all(params, steps):
    return jnp.where(steps.terminated, 0, everywhere(params, steps.next_observation))


def main():
    state = pqn.collector.init(jax.random.key(0))
    params = pqn.QNetwork().init(jax.random.key(1), state.timestep.observation)
    steps = pqn.collector.collect(state, pqn.policy, (params, 0.5), pqn.ROLLOUT)[2]
    # In the second, one step in fifty meets a time limit, where Breakout's own is one in 1,000.
    cut = np.random.default_rng(0).random(steps.shape) < 0.02
    for name, x in {
        "successors": steps,
        "successors, many limits": steps.replace(truncated=cut),
    }.items():
        first_call = seconds(lambda x=x: ours(params, x))
        np.testing.assert_allclose(ours(params, x), on_all(params, x), atol=1e-4)
        contenders = {
            "jaxagents": lambda x=x: ours(params, x),
            "every successor": lambda x=x: on_all(params, x),
        }
        report(name, race(contenders), first_call)
