"""Records a scripted CartPole expert as a Minari data set, loads that, and clones the expert."""

import argparse
import os
import tempfile
from unittest import mock

import gymnax
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxagents as ja

DATASET, TIME_LIMIT, BATCH = "cartpole/expert-v0", 500, 256


def expert(state, timestep, key):
    """Pushes the cart under the falling pole, with a slight pull back to the centre."""
    lean = timestep.observation @ jnp.array([0.05, 0.2, 1.0, 0.5])
    return state, (lean > 0).astype(int), None


def cartpole(lanes):
    return ja.envs.make_collector(gymnax.make("CartPole-v1")[0], lanes)


def record(key, lanes):
    collector = cartpole(lanes)
    _, _, steps = collector.collect(collector.init(key), expert, None, TIME_LIMIT)
    specs = {"observation_spec": collector.observation_spec, "action_spec": collector.action_spec}
    ja.data.to_minari(steps, DATASET, **specs)


class Student(nnx.Module):
    def __init__(self, moments, width, num_actions, rngs):
        self.moments = nnx.data(moments)
        self.hidden = nnx.Linear(width, 64, rngs=rngs)
        self.output = nnx.Linear(64, num_actions, rngs=rngs)

    def __call__(self, observation):
        return self.output(nnx.tanh(self.hidden(self.moments.normalize(observation))))


def clone(steps, seed=0, updates=3000, num_actions=2):
    """Fits a network to the actions in `[N]` steps."""
    rngs, example = nnx.Rngs(seed), steps.observation[0]
    moments = ja.RunningMoments.init(example).update(steps.observation, steps.valid)
    student = Student(moments, len(example), num_actions, rngs)
    graph, params, rest = nnx.split(student, nnx.Param, ...)
    optimizer = optax.adam(optax.linear_schedule(1e-2, 0, updates))

    def loss(params, observation, action, valid):
        logits = nnx.merge(graph, params, rest)(observation)
        surprise = optax.softmax_cross_entropy_with_integer_labels(logits, action)
        return ja.masked_mean(surprise, valid)

    def update(carry, _):
        params, optimizer_state, iterator = carry
        iterator, batch = ja.get_next(iterator)
        changes, optimizer_state = optimizer.update(jax.grad(loss)(params, *batch), optimizer_state)
        return (optax.apply_updates(params, changes), optimizer_state, iterator), None

    rows = (steps.observation, steps.action, steps.valid)
    dataset = ja.ArrayDataset(rows, BATCH, shuffle_key=rngs(), repeat=True)
    start = (params, optimizer.init(params), ja.dataset_iterator(dataset))
    (params, _, _), _ = jax.lax.scan(update, start, length=updates)
    return nnx.merge(graph, params, rest)


def evaluate(student, key, episodes=100):
    def greedy(student, timestep, key):
        return student, student(timestep.observation).argmax(-1), None

    result = cartpole(episodes).evaluate(key, greedy, student, max_steps=TIME_LIMIT)
    return float(result.mean_return)


def main(seed=0, lanes=32, updates=3000, episodes=100):
    record_key, evaluate_key = jax.random.split(jax.random.key(seed))
    # Minari keeps its data sets where this variable says, which is put back afterwards.
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MINARI_DATASETS_PATH=folder),
    ):
        record(record_key, lanes)
        steps = ja.data.from_minari(DATASET)
    print(f"Loaded {steps.is_first.sum()} episodes, {len(steps.reward)} steps in all.")

    score = evaluate(clone(steps, seed, updates), evaluate_key, episodes)
    print(f"Mean return over {episodes} evaluation episodes: {score:.1f}")
    return score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
