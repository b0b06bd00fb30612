"""PPO with continuous actions on Gymnasium's Pendulum.

Pendulum only ever ends by its time limit, and Gymnasium puts a filler step after each end. So
this needs both the true final observation and the `valid` mask.
"""

import argparse

import gymnasium
import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax.scipy.stats import norm
from tqdm import trange

import jaxagents as ja

LANES, ROLLOUT, EPOCHS, MINIBATCHES = 16, 128, 10, 8
DISCOUNT, LAMBDA, CLIP, REWARD_SCALE = 0.95, 0.95, 0.2, 0.1


class Networks(nn.Module):
    actions: int

    @nn.compact
    def __call__(self, x):
        def mlp(outputs):
            hidden = nn.tanh(nn.Dense(64)(nn.tanh(nn.Dense(64)(x))))
            return nn.Dense(outputs, kernel_init=nn.initializers.zeros)(hidden)

        log_scale = self.param("log_scale", nn.initializers.zeros, (self.actions,))
        return mlp(self.actions), jnp.exp(log_scale), mlp(1)[..., 0]


def main(seed=0, updates=80):
    env = gymnasium.make_vec("Pendulum-v1", LANES)
    collector = ja.envs.make_collector(env)
    spec = collector.action_spec
    networks = Networks(spec.shape[0])
    rate = optax.linear_schedule(2e-3, 0, updates * EPOCHS * MINIBATCHES)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate))

    def policy(agent, timestep, key):
        params, moments = agent
        mean, scale, _ = networks.apply(params, moments.normalize(timestep.observation))
        draw = mean + scale * jax.random.normal(key, mean.shape)
        # The environment gets a legal action; the loss needs the draw behind it.
        action = ja.specs.scale_from_unit(spec, draw.clip(-1, 1))
        return agent, action, (draw, norm.logpdf(draw, mean, scale).sum(-1))

    def loss(params, inputs, draw, old_log_probability, advantages, targets, valid):
        mean, scale, values = networks.apply(params, inputs)
        ratio = jnp.exp(norm.logpdf(draw, mean, scale).sum(-1) - old_log_probability)
        gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
        return ja.masked_mean(0.5 * (values - targets) ** 2 - gain, valid)

    def descend(learner, batch):
        params, optimizer_state = learner
        changes, optimizer_state = optimizer.update(jax.grad(loss)(params, *batch), optimizer_state)
        return (optax.apply_updates(params, changes), optimizer_state), None

    @jax.jit
    def update(learner, moments, state, tracker, key):
        state, _, steps = collector.collect(state, policy, (learner[0], moments), ROLLOUT)
        inputs, next_inputs = map(moments.normalize, (steps.observation, steps.next_observation))
        advantages, targets = ja.gae(
            REWARD_SCALE * steps.reward,
            values=networks.apply(learner[0], inputs)[2],
            next_values=networks.apply(learner[0], next_inputs)[2],
            discount=DISCOUNT,
            lambda_=LAMBDA,
            **steps.ends,
        )
        advantages = ja.standardize(advantages, steps.valid)
        rows = (inputs, *steps.extras, advantages, targets, steps.valid)

        def epoch(learner, key):
            batches = ja.minibatches(key, rows, MINIBATCHES, batch_dims=2)
            return jax.lax.scan(descend, learner, batches)

        learner, _ = jax.lax.scan(epoch, learner, jax.random.split(key, EPOCHS))
        moments = moments.update(steps.observation, steps.valid)
        return learner, moments, state, *tracker.update(steps)

    params_key, env_key, judge_key, *keys = jax.random.split(jax.random.key(seed), 3 + updates)
    blank = ja.specs.zero_spec_nest(collector.observation_spec)
    params, moments = networks.init(params_key, blank), ja.RunningMoments.init(blank)
    learner = (params, optimizer.init(params))
    state, tracker = collector.init(env_key), ja.EpisodeTracker.init(LANES)
    for i in (bar := trange(updates)):
        *run, episodes = update(learner, moments, state, tracker, keys[i])
        learner, moments, state, tracker = run
        if episodes.valid.any():
            bar.set_description(f"return {episodes.mean_return:5.0f}")

    result = collector.evaluate(
        judge_key, policy, (learner[0], moments), max_steps=2000, episodes_per_lane=7
    )
    env.close()
    score = result.mean_return
    print(f"Mean return over {result.returns.size} evaluation episodes: {score:.1f}")
    return float(score)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
