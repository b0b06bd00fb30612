"""A policy gradient learns gymnax's CartPole, with the five core pieces numbered below."""

import argparse

import gymnax
import jax
import optax
from flax import nnx
from tqdm import trange

import jaxagents as ja

LANES, ROLLOUT, BATCH, DISCOUNT = 32, 256, 2048, 0.99


def mlp(inputs, outputs, rngs):
    last = nnx.Linear(64, outputs, kernel_init=nnx.initializers.zeros, rngs=rngs)
    return nnx.Sequential(nnx.Linear(inputs, 64, rngs=rngs), nnx.tanh, last)


class Networks(nnx.Module):
    def __init__(self, observation_spec, action_spec, rngs):
        # 1. Specs size the networks, and turn observations into their inputs.
        self.spec, self.head = observation_spec, ja.ActionHead(action_spec)
        width = len(self.encode(ja.specs.zero_spec_nest(observation_spec)))
        self.actor = mlp(width, self.head.size, rngs)
        self.critic = mlp(width, 1, rngs)

    def encode(self, observation):
        return ja.specs.spec_features(self.spec, observation)

    def value(self, features):
        return self.critic(features)[:, 0] / (1 - DISCOUNT)


def loss(networks, features, actions, returns, valid):
    errors = returns - networks.value(features)
    advantages = ja.standardize(jax.lax.stop_gradient(errors), valid)
    surprise = -networks.head(networks.actor(features)).log_prob(actions)
    return ja.masked_mean(surprise * advantages + ((1 - DISCOUNT) * errors) ** 2, valid)


class Agent(nnx.Module):
    def __init__(self, networks, updates):
        self.networks = networks
        rate = optax.linear_schedule(1e-2, 0, updates * LANES * ROLLOUT // BATCH)
        self.optimizer = nnx.Optimizer(networks, optax.adam(rate), wrt=nnx.Param)

    def learn(self, steps, key):
        # 2. BatchSquash lets a network for [N] rows value the [T, B] successors.
        squash = ja.BatchSquash(2)
        flat, batch_shape = squash.flatten(self.networks.encode(steps.next_observation))
        next_values = squash.unflatten(self.networks.value(flat), batch_shape)

        # 3. Packing finds the episodes and their returns. Those cut short are bootstrapped.
        history = ja.pack_history(
            steps, DISCOUNT, observation_spec=self.networks.spec, next_values=next_values
        )

        # 4. An iterator deals shuffled batches, inside jit.
        rows = (history.observation_features, history.actions, history.returns, history.valid)
        iterator = ja.dataset_iterator(ja.ArrayDataset(rows, BATCH, shuffle_key=key, repeat=True))
        for _ in range(LANES * ROLLOUT // BATCH):
            iterator, batch = ja.get_next(iterator)
            self.optimizer.update(self.networks, nnx.grad(loss)(self.networks, *batch))


def policy(networks, timestep, key):
    logits = networks.actor(networks.encode(timestep.observation))
    return networks, networks.head(logits).sample(key)[0], None


def main(seed=0, updates=150):
    env, _ = gymnax.make("CartPole-v1")
    collector = ja.envs.make_collector(env, LANES)
    rngs = nnx.Rngs(seed)
    agent = Agent(Networks(collector.observation_spec, collector.action_spec, rngs), updates)

    # 5. function_in_tf1 compiles the method, and keeps its updates to the agent.
    learn = ja.function_in_tf1()(agent.learn)

    state, tracker = collector.init(rngs()), ja.EpisodeTracker.init(LANES)
    for _ in (bar := trange(updates)):
        state, _, steps = collector.collect(state, policy, agent.networks, ROLLOUT)
        learn(steps, rngs())
        tracker, episodes = tracker.update(steps)
        if episodes.valid.any():
            bar.set_description(f"return {episodes.mean_return:3.0f}")

    result = collector.evaluate(rngs(), policy, agent.networks, max_steps=500, num_envs=100)
    score = result.mean_return
    print(f"Mean return over 100 evaluation episodes: {score:.1f}")
    return float(score)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
