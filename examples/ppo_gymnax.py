"""PPO on gymnax's CartPole: the whole run is one compiled program, mapped over seeds."""

import argparse

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxagents as ja

LANES, ROLLOUT, EPOCHS, MINIBATCHES = 16, 128, 4, 4
DISCOUNT, LAMBDA, CLIP, REWARD_SCALE = 0.99, 0.95, 0.2, 0.05


def dense(outputs, scale):
    # Not orthogonal weights: mapped over seeds, their QR can deadlock jaxlib on few cores.
    return nn.Dense(
        outputs, kernel_init=nn.initializers.variance_scaling(scale**2, "fan_in", "normal")
    )


def mlp(outputs, scale):
    return nn.Sequential([dense(64, 1.0), nn.tanh, dense(64, 1.0), nn.tanh, dense(outputs, scale)])


head = ja.ActionHead(ja.specs.BoundedTensorSpec((), np.int32, 0, 1))
actor, critic = mlp(head.size, 0.01), mlp(1, 1.0)


def value(params, observation):
    return critic.apply(params["critic"], observation)[..., 0]


def policy(params, timestep, key):
    logits = actor.apply(params["actor"], timestep.observation)
    return params, head(logits).sample(key)[0], logits


def loss(params, observation, action, old_log_probability, advantages, targets):
    choice = head(actor.apply(params["actor"], observation))
    ratio = jnp.exp(choice.log_prob(action) - old_log_probability)
    gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
    errors = value(params, observation) - targets
    return (0.25 * errors**2 - gain - 0.01 * choice.entropy()).mean()


def train(key, env, updates, progress=None):
    """Returns the parameters, and each update's mean episode return (NaN where none ended)."""
    collector = ja.envs.make_collector(env, LANES)
    rate = optax.linear_schedule(1e-3, 0, updates * EPOCHS * MINIBATCHES)
    optimizer = optax.adam(rate, eps=1e-5)

    def descend(learner, batch):
        params, optimizer_state = learner
        changes, optimizer_state = optimizer.update(jax.grad(loss)(params, *batch), optimizer_state)
        return (optax.apply_updates(params, changes), optimizer_state), None

    def update(carry, key):
        learner, state, tracker = carry
        params = learner[0]
        state, _, steps = collector.collect(state, policy, params, ROLLOUT)
        advantages, targets = ja.gae(
            REWARD_SCALE * steps.reward,
            values=value(params, steps.observation),
            next_values=value(params, steps.next_observation),
            discount=DISCOUNT,
            lambda_=LAMBDA,
            **steps.ends,
        )
        old = head(steps.extras).log_prob(steps.action)
        advantages = ja.standardize(advantages, steps.valid)
        rows = (steps.observation, steps.action, old, advantages, targets)

        def epoch(learner, key):
            batches = ja.minibatches(key, rows, MINIBATCHES, batch_dims=2)
            return jax.lax.scan(descend, learner, batches)

        learner, _ = jax.lax.scan(epoch, learner, jax.random.split(key, EPOCHS))
        tracker, episodes = tracker.update(steps)
        if progress:
            jax.debug.callback(progress)
        return (learner, state, tracker), episodes.mean_return

    keys, blank = jax.random.split(key, 4), ja.specs.zero_spec_nest(collector.observation_spec)
    params = {"actor": actor.init(keys[0], blank), "critic": critic.init(keys[1], blank)}
    carry = (params, optimizer.init(params)), collector.init(keys[2]), ja.EpisodeTracker.init(LANES)
    ((params, _), _, _), curve = jax.lax.scan(update, carry, jax.random.split(keys[3], updates))
    return params, curve


def evaluate(key, env, params):
    """The mean return of 100 episodes, one a lane."""
    judge = ja.envs.make_collector(env, 100)
    return judge.evaluate(key, policy, params, max_steps=500).mean_return


def main(seeds=5, updates=128, plot="ppo_gymnax.png"):
    env, _ = gymnax.make("CartPole-v1")
    with tqdm(total=updates) as bar:

        def run(seed):
            train_key, judge_key = jax.random.split(jax.random.key(seed))
            params, curve = train(train_key, env, updates, bar.update)
            return evaluate(judge_key, env, params), curve

        scores, curves = jax.device_get(jax.jit(jax.vmap(run))(jnp.arange(seeds)))

    axes = Figure(layout="constrained").subplots()
    axes.set(title="PPO on CartPole", xlabel="environment steps", ylabel="mean episode return")
    for seed, curve in enumerate(curves):
        ended = np.flatnonzero(~np.isnan(curve))
        axes.plot((ended + 1) * LANES * ROLLOUT, curve[ended], label=f"seed {seed}")
        print(f"Seed {seed}: mean return over 100 evaluation episodes: {scores[seed]:.1f}")
    axes.legend()
    axes.figure.savefig(plot)
    print(f"Learning curves are in {plot}")
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--plot", default="ppo_gymnax.png")
    main(**vars(parser.parse_args()))
