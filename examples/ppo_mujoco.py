"""PPO on Gymnasium's MuJoCo tasks, with CleanRL's settings and the environment inside `jit`."""

import argparse

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from tqdm import trange

import jaxagents as ja

ROLLOUT, EPOCHS, MINIBATCHES = 2048, 10, 32
DISCOUNT, LAMBDA, CLIP = 0.99, 0.95, 0.2


class Networks(nn.Module):
    head: ja.ActionHead

    @nn.compact
    def __call__(self, x):
        def dense(size, gain):
            return nn.Dense(size, kernel_init=nn.initializers.orthogonal(gain))

        def mlp(outputs, gain):
            hidden = nn.tanh(dense(64, 2**0.5)(nn.tanh(dense(64, 2**0.5)(x))))
            return dense(outputs, gain)(hidden)

        log_scale = self.param("log_scale", nn.initializers.zeros, (self.head.num_scales,))
        return self.head(mlp(self.head.size, 0.01), log_scale=log_scale), mlp(1, 1.0)[..., 0]


def build(env, updates, key):
    """The first `run`, and `update(run) -> (run, episodes)`, which collects and then learns."""
    collector = ja.envs.make_collector(env)
    networks = Networks(ja.ActionHead(collector.action_spec))
    adam = optax.adam(optax.linear_schedule(3e-4, 0, updates * EPOCHS * MINIBATCHES), eps=1e-5)
    optimizer = optax.flatten(optax.chain(optax.clip_by_global_norm(0.5), adam))

    def policy(agent, timestep, key):
        params, moments = agent
        choice, _ = networks.apply(params, moments.normalize(timestep.observation, clip=10))
        return agent, *choice.sample(key)  # The clipped action, and the draw that the loss needs.

    def judge(params, inputs, draw):
        choice, values = networks.apply(params, inputs)
        return choice.log_prob(draw), values

    def loss(params, inputs, draw, old_log_probability, old_values, advantages, targets, valid):
        log_probability, values = judge(params, inputs, draw)
        ratio = jnp.exp(log_probability - old_log_probability)
        advantages = ja.standardize(advantages, valid)
        gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
        near = values.clip(old_values - CLIP, old_values + CLIP)
        error = 0.5 * jnp.maximum((values - targets) ** 2, (near - targets) ** 2)
        return ja.masked_mean(0.5 * error - gain, valid)

    def descend(learner, batch):
        params, optimizer_state = learner
        changes, optimizer_state = optimizer.update(jax.grad(loss)(params, *batch), optimizer_state)
        return (optax.apply_updates(params, changes), optimizer_state), None

    @jax.jit
    def update(run):
        learner, moments, scaler, tracker, state, key = run
        state, _, steps = collector.collect(state, policy, (learner[0], moments), ROLLOUT)
        inputs, next_inputs = (
            moments.normalize(x, clip=10) for x in (steps.observation, steps.next_observation)
        )
        log_probability, values = judge(learner[0], inputs, steps.extras)
        scaler, rewards = scaler.update(steps, DISCOUNT)
        advantages, targets = ja.gae(
            rewards,
            values=values,
            next_values=networks.apply(learner[0], next_inputs)[1],
            discount=DISCOUNT,
            lambda_=LAMBDA,
            **steps.ends,
        )
        rows = (inputs, steps.extras, log_probability, values, advantages, targets, steps.valid)

        def epoch(learner, key):
            batches = ja.minibatches(key, rows, MINIBATCHES, batch_dims=2)
            return jax.lax.scan(descend, learner, batches)

        key, epochs_key = jax.random.split(key)
        learner, _ = jax.lax.scan(epoch, learner, jax.random.split(epochs_key, EPOCHS))
        tracker, episodes = tracker.update(steps)
        moments = moments.update(steps.observation, steps.valid)
        return (learner, moments, scaler, tracker, state, key), episodes

    params_key, env_key, key = jax.random.split(key, 3)
    blank = ja.specs.zero_spec_nest(collector.observation_spec)
    params = networks.init(params_key, blank)
    statistics = ja.RunningMoments.init(blank), ja.ReturnScaler.init(1), ja.EpisodeTracker.init(1)
    return ((params, optimizer.init(params)), *statistics, collector.init(env_key), key), update


def main(env="Hopper-v4", seed=0, steps=1_000_000):
    """Gives the step at which each training episode ended, and its return."""
    updates, ends, returns = steps // ROLLOUT, [], []
    run, update = build(gymnasium.make(env), updates, jax.random.key(seed))
    for i in (bar := trange(updates)):
        run, episodes = update(run)
        episodes = jax.device_get(episodes)
        ends.extend(i * ROLLOUT + np.flatnonzero(episodes.valid) + 1)
        returns.extend(episodes.returns[episodes.valid])
        bar.set_description(f"return {np.mean(returns[-10:]):5.0f}")
    print(f"Mean return of the last 100 training episodes: {np.mean(returns[-100:]):.0f}")
    return np.array(ends), np.array(returns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="Hopper-v4")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=1_000_000)
    main(**vars(parser.parse_args()))
