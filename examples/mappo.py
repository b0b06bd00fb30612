"""Recurrent MAPPO on JaxMARL's simple_spread, where three agents must cover three landmarks.

The agents share one actor, and each has a memory of its own. The critic sees all their
observations. Rewards and values are `[T, B, agents]`, and the flags stay `[T, B]`.
"""

import argparse

import jax
import jax.numpy as jnp
import jaxmarl
import optax
from flax import linen as nn
from tqdm import tqdm

import jaxagents as ja

LANES, ROLLOUT, EPOCHS, MINIBATCHES, HIDDEN = 64, 32, 4, 4, 64
DISCOUNT, LAMBDA, CLIP = 0.95, 0.9, 0.2
# One agent's spec, so that each agent has a log-probability of its own.
head = ja.ActionHead(ja.specs.BoundedTensorSpec((), int, 0, 4))


class Actor(nn.Module):
    @nn.compact
    def __call__(self, carry, observation):
        x = nn.relu(nn.Dense(HIDDEN)(observation["observation"]))
        carry, remembered = nn.GRUCell(HIDDEN)(carry, x)
        x = nn.relu(nn.Dense(HIDDEN)(x + remembered))
        return carry, nn.Dense(head.size, kernel_init=nn.initializers.zeros)(x)


class Critic(nn.Module):
    @nn.compact
    def __call__(self, observation):
        own = nn.relu(nn.Dense(HIDDEN)(observation["observation"]))
        team = nn.Dense(HIDDEN)(own.mean(-2, keepdims=True))
        return nn.Dense(1)(nn.relu(nn.Dense(HIDDEN)(own) + team))[..., 0]


actor, critic = Actor(), Critic()


def policy(agent, timestep, key):
    params, carry = agent
    carry = jnp.where(timestep.is_first[:, None, None], 0, carry)
    carry, logits = actor.apply(params["actor"], carry, timestep.observation)
    return (params, carry), head(logits).sample(key)[0], logits


def loss(params, carry, steps, advantages, targets):
    cell, blank = actor.bind(params["actor"]), jnp.zeros_like(carry)
    _, logits = ja.unroll(
        cell, carry, steps.observation, is_first=steps.is_first, initial_carry=blank
    )
    ratio = jnp.exp(head(logits).log_prob(steps.action) - head(steps.extras).log_prob(steps.action))
    gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
    entropy = head(logits).entropy()
    errors = critic.apply(params["critic"], steps.observation) - targets
    return ja.masked_mean(0.5 * errors**2 - gain - 0.01 * entropy, steps.observation["active"])


def main(seed=0, updates=300):
    collector = ja.envs.make_collector(jaxmarl.make("MPE_simple_spread_v3"), LANES)
    team = (len(collector.agents),)
    rate = optax.linear_schedule(2e-3, 0, updates * EPOCHS * MINIBATCHES)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate))

    def descend(learner, batch):
        params, optimizer_state = learner
        changes, optimizer_state = optimizer.update(jax.grad(loss)(params, *batch), optimizer_state)
        return (optax.apply_updates(params, changes), optimizer_state), None

    @jax.jit
    def update(learner, carry, state, scaler, key):
        params = learner[0]
        state, (_, next_carry), steps = collector.collect(state, policy, (params, carry), ROLLOUT)
        scaler, rewards = scaler.update(steps, DISCOUNT)
        advantages, targets = ja.gae(
            rewards,
            values=critic.apply(params["critic"], steps.observation),
            next_values=critic.apply(params["critic"], steps.next_observation),
            discount=DISCOUNT,
            lambda_=LAMBDA,
            **steps.ends,
        )
        rows = (carry, steps, ja.standardize(advantages, steps.valid), targets)

        def epoch(learner, key):  # Whole lanes are shuffled, each with its carry.
            batches = ja.minibatches(key, rows, MINIBATCHES, axis=(0, 1, 1, 1))
            return jax.lax.scan(descend, learner, batches)

        learner, _ = jax.lax.scan(epoch, learner, jax.random.split(key, EPOCHS))
        return learner, next_carry, state, scaler

    actor_key, critic_key, env_key, judge_key, *keys = jax.random.split(
        jax.random.key(seed), 4 + updates
    )
    state, blank = collector.init(env_key), jnp.zeros((LANES, *team, HIDDEN))
    params = {
        "actor": actor.init(actor_key, blank, state.timestep.observation),
        "critic": critic.init(critic_key, state.timestep.observation),
    }

    def score(params):
        result = collector.evaluate(
            judge_key, policy, (params, blank), max_steps=200, episodes_per_lane=4
        )
        return float(result.mean_return.mean())

    run = (params, optimizer.init(params)), blank, state, ja.ReturnScaler.init(LANES, team)
    for key in tqdm(keys):
        run = jax.block_until_ready(update(*run, key))
    before, after = score(params), score(run[0][0])
    print(f"An agent's mean return over {4 * LANES} episodes: {before:.1f}, and then {after:.1f}")
    return before, after


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
