"""Soft actor-critic on one of Gymnasium's MuJoCo tasks, with replay on the device.

The environment, the replay and the learner all run in one `scan`.
"""

import argparse
from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from matplotlib.figure import Figure
from tqdm import trange

import jaxagents as ja

BATCH, HIDDEN, WARM_UP, CAPACITY = 256, 256, 2000, 1_000_000
DISCOUNT, TARGET_RATE, LEARNING_RATE = 0.99, 0.005, 1e-3
ROUND, EVALUATION_EPISODES = 250, 10  # A round is the steps in one compiled call.
optimizer = optax.adam(LEARNING_RATE)


def mlp(outputs):
    return nn.Sequential([nn.Dense(HIDDEN), nn.relu, nn.Dense(HIDDEN), nn.relu, nn.Dense(outputs)])


class SAC:
    """Its critics see actions scaled to [-1, 1], the units in which the head gives densities."""

    def __init__(self, action_spec):
        self.spec, self.head = action_spec, ja.ActionHead(action_spec, squash=True)
        self.actor, self.critic = mlp(2 * self.head.size), mlp(1)

    def init(self, key, observation):
        actor_key, *critic_keys = jax.random.split(key, 3)
        pair = jnp.concatenate([observation, jnp.zeros(self.head.size)])
        params = {
            "actor": self.actor.init(actor_key, observation),
            "critics": [self.critic.init(key, pair) for key in critic_keys],
            "log_temperature": jnp.zeros(()),
        }
        return params, jax.tree.map(jnp.copy, params["critics"]), optimizer.init(params)

    def choice(self, actor, observation):
        mean, log_scale = jnp.split(self.actor.apply(actor, observation), 2, -1)
        return self.head(mean, log_scale=log_scale.clip(-10, 2))

    def draw(self, actor, observation, key):
        """An action and its log-probability."""
        choice = self.choice(actor, observation)
        action, draw = choice.sample(key)
        return action, choice.log_prob(draw)

    def values(self, critics, observation, action):
        pair = jnp.concatenate([observation, ja.specs.scale_to_unit(self.spec, action)], -1)
        return jnp.stack([self.critic.apply(critic, pair)[:, 0] for critic in critics])

    def policy(self, actor, timestep, key):
        return actor, self.draw(actor, timestep.observation, key)[0], None

    def greedy_policy(self, actor, timestep, key):
        return actor, self.choice(actor, timestep.observation).mode(), None

    def loss(self, params, target_critics, batch, key):
        fixed, (now_key, next_key) = jax.lax.stop_gradient(params), jax.random.split(key)
        temperature = jnp.exp(fixed["log_temperature"])

        action, log_probability = self.draw(fixed["actor"], batch.next_observation, next_key)
        future = self.values(target_critics, batch.next_observation, action).min(0)
        # The batch's discount is zero after a fall, but not at a time limit.
        target = batch.reward + batch.discount * (future - temperature * log_probability)
        errors = self.values(params["critics"], batch.observation, batch.action) - target

        action, log_probability = self.draw(params["actor"], batch.observation, now_key)
        value = self.values(fixed["critics"], batch.observation, action).min(0)
        spare_entropy = jax.lax.stop_gradient(self.head.num_scales - log_probability)
        losses = (errors**2).sum(0) + temperature * log_probability - value
        return ja.masked_mean(losses + params["log_temperature"] * spare_entropy, batch.valid)

    def update(self, agent, batch, key):
        params, target_critics, state = agent
        grads = jax.grad(self.loss)(params, target_critics, batch, key)
        changes, state = optimizer.update(grads, state)
        params = optax.apply_updates(params, changes)
        target_critics = optax.incremental_update(params["critics"], target_critics, TARGET_RATE)
        return params, target_critics, state


def learn(sac, buffer, run, steps):
    agent, replay, tracker, key = run
    key, batch_key, update_key = jax.random.split(key, 3)
    replay = buffer.add(replay, steps)
    batch = buffer.sample_transitions(replay, batch_key, BATCH, discount=DISCOUNT)
    tracker, episodes = tracker.update(steps)
    return (sac.update(agent, batch, update_key), replay, tracker, key), episodes


@partial(jax.jit, static_argnums=(0, 1, 2, 4), donate_argnums=3)  # Donated, so it adds in place.
def train(collector, sac, buffer, carry, num_steps):
    def step(carry, _):
        state, run = carry
        state, _, steps = collector.collect(state, sac.policy, run[0][0]["actor"], 1)
        run, episodes = learn(sac, buffer, run, steps)
        return (state, run), episodes

    return jax.lax.scan(step, carry, length=num_steps)


def start(env, seed):
    """All that training needs, once the untrained actor has filled the buffer a little."""
    collector = ja.envs.make_collector(gymnasium.make(env))
    sac, buffer = SAC(collector.action_spec), ja.ReplayBuffer(CAPACITY, 1, share_observations=True)
    params_key, env_key, key = jax.random.split(jax.random.key(seed), 3)
    state = collector.init(env_key)
    agent = sac.init(params_key, state.timestep.observation[0])
    state, _, steps = collector.collect(state, sac.policy, agent[0]["actor"], WARM_UP)
    tracker, _ = ja.EpisodeTracker.init(1).update(steps)
    return collector, sac, buffer, state, (agent, buffer.load(steps), tracker, key)


def main(env="Hopper-v5", seed=0, updates=20_000, plot="sac.png"):
    collector, sac, buffer, state, run = start(env, seed)
    judge = ja.envs.make_collector([gymnasium.make(env) for _ in range(EVALUATION_EPISODES)])

    def score(actor):
        result = judge.evaluate(jax.random.key(seed), sac.greedy_policy, actor, max_steps=1000)
        return float(result.returns.mean())  # Unlike mean_return, this counts unfinished episodes.

    before, curve = score(run[0][0]["actor"]), {}
    for done in (bar := trange(0, updates, ROUND)):
        num_steps = min(ROUND, updates - done)
        (state, run), episodes = train(collector, sac, buffer, (state, run), num_steps)
        episodes = jax.device_get(episodes)
        for step in np.flatnonzero(episodes.valid):
            curve[WARM_UP + done + step] = episodes.returns[step].item()
            bar.set_description(f"return {episodes.returns[step].item():.0f}")

    after = score(run[0][0]["actor"])
    print(f"Mean return over {EVALUATION_EPISODES} episodes: {after:.0f}; untrained, {before:.0f}")
    axes = Figure(layout="constrained").subplots()
    axes.set(title=f"SAC on {env}", xlabel="environment steps", ylabel="episode return")
    axes.plot(curve.keys(), curve.values())
    axes.figure.savefig(plot)
    print(f"The learning curve is in {plot}")
    return before, after


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="Hopper-v5")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=20_000, help="one for each step")
    parser.add_argument("--plot", default="sac.png")
    main(**vars(parser.parse_args()))
