"""PQN on MinAtar's Breakout: Q-learning with no replay and no target network.

The settings are those published for MinAtar (Gallici et al., 2025). One compiled program trains
every seed.
"""

import argparse

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxagents as ja

LANES, ROLLOUT, EPOCHS, MINIBATCHES, DISCOUNT, LAMBDA = 128, 32, 2, 32, 0.99, 0.65

collector = ja.envs.make_collector(gymnax.make("Breakout-MinAtar")[0], LANES)
head = ja.ActionHead(collector.action_spec)


class QNetwork(nn.Module):
    @nn.compact
    def __call__(self, x):  # [batch, 10, 10, channels]
        # A 3 x 3 convolution. On a CPU, nn.Conv's gradient is many times slower inside a scan.
        x = jnp.concatenate([x[:, i : i + 8, j : j + 8] for i, j in np.ndindex(3, 3)], -1)
        for size in 16, 128:
            x = nn.Dense(size, kernel_init=nn.initializers.he_normal())(x)
            x = nn.relu(nn.LayerNorm()(x)).reshape(len(x), -1)
        return nn.Dense(head.size)(x)


q_values = QNetwork().apply


def policy(agent, timestep, key):
    params, epsilon = agent
    q = q_values(params, timestep.observation)
    return agent, head.epsilon_greedy(q, epsilon).sample(key)[0], q.max(-1)


def loss(params, observation, action, targets):
    chosen = (q_values(params, observation) * nn.one_hot(action, head.size)).sum(-1)
    return 0.5 * ((chosen - targets) ** 2).mean()


def learn(learner, rows, key):
    def descend(learner, batch):
        return learner.apply_gradients(grads=jax.grad(loss)(learner.params, *batch)), None

    def epoch(learner, key):
        return jax.lax.scan(descend, learner, ja.minibatches(key, rows, MINIBATCHES, batch_dims=2))

    return jax.lax.scan(epoch, learner, jax.random.split(key, EPOCHS))[0]


def update(learner, state, epsilon, key):
    params = learner.params
    state, _, steps = collector.collect(state, policy, (params, epsilon), ROLLOUT)
    # The policy has valued each row, so only interrupted rows' successors need the network.
    future = ja.successor_values(lambda x: q_values(params, x).max(-1), steps, steps.extras)
    targets = ja.lambda_returns(
        steps.reward, next_values=future, discount=DISCOUNT, lambda_=LAMBDA, **steps.ends
    )
    return learn(learner, (steps.observation, steps.action, targets), key), state, steps


def first_learner(key, updates):
    rate = optax.linear_schedule(5e-4, 0, updates * EPOCHS * MINIBATCHES)
    params = QNetwork().init(key, ja.specs.zero_spec_nest(collector.observation_spec, (1,)))
    optimizer = optax.chain(optax.clip_by_global_norm(10), optax.radam(rate))
    return TrainState.create(apply_fn=None, params=params, tx=optimizer)


def train(seed, updates, progress):
    """The greedy policy's mean return, and that of each update's episodes (NaN if none ended)."""

    def step(run, inputs):
        learner, state, steps = update(*run[:2], *inputs)
        tracker, episodes = run[2].update(steps)
        jax.debug.callback(progress)
        return (learner, state, tracker), episodes.mean_return

    params_key, env_key, judge_key, key = jax.random.split(jax.random.key(seed), 4)
    epsilons = jnp.interp(jnp.arange(updates), jnp.array([0, updates / 10]), jnp.array([1, 0.05]))
    run = first_learner(params_key, updates), collector.init(env_key), ja.EpisodeTracker.init(LANES)
    (learner, *_), curve = jax.lax.scan(step, run, (epsilons, jax.random.split(key, updates)))
    result = collector.evaluate(judge_key, policy, (learner.params, 0.0), max_steps=1000)
    return result.mean_return, curve


def main(seeds=2, updates=2441, plot="pqn.png"):
    with tqdm(total=seeds * updates) as bar:  # On a CPU, lax.map is quicker than vmap.
        found = jax.lax.map(lambda seed: train(seed, updates, bar.update), jnp.arange(seeds))
        scores, curves = jax.device_get(found)

    axes = Figure(layout="constrained").subplots()
    axes.set(title="PQN on Breakout", xlabel="environment steps", ylabel="mean episode return")
    for seed, curve in enumerate(curves):
        axes.plot(np.arange(1, updates + 1) * LANES * ROLLOUT, curve, label=f"seed {seed}")
        print(f"Seed {seed}: mean greedy return over {LANES} episodes: {scores[seed]:.1f}")
    axes.legend()
    axes.figure.savefig(plot)
    print(f"Learning curves are in {plot}")
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument(
        "--updates", type=int, default=2441, help=f"of {LANES * ROLLOUT} steps each"
    )
    parser.add_argument("--plot", default="pqn.png")
    main(**vars(parser.parse_args()))
