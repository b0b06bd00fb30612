"""Every kind of object that users store: how to make one, and how its run goes on.

The writer runs this with an old release and the tests with today's code, so it uses public names
only. A case that has fixtures must not change: add another.
"""

import collections
import importlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, get_origin

import jax
import jax.numpy as jnp
import numpy as np

import jaxagents as ja
from jaxagents import specs
from jaxagents.specs import distribution_spec


class Case(NamedTuple):
    make: Callable  # From a seed. Every seed gives one tree structure.
    go_on: Callable  # From the object to arrays, in dicts, lists and tuples.
    checkpoint: str | None = "checkpoint"  # None where Orbax has nothing to save.
    needs: str | None = None  # An optional library.


def arrays(tree):
    """Every leaf as a NumPy array, by its path."""

    def plain(x):
        is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x)

    return {jax.tree_util.keystr(path): plain(x) for path, x in jax.tree.leaves_with_path(tree)}


def read(value, names):
    return {name: getattr(value, name) for name in names.split()}


# Steps, and their rearrangements


def rollout(seed, is_first=False):
    """Two lanes of six rows. Both end in mid-episode, and one has a filler row."""
    numbers = np.sin(np.arange(72, dtype=np.float32) + 100 * seed).reshape(6, 6, 2)
    row = np.arange(12, dtype=np.int32).reshape(6, 2)
    return ja.Steps(
        observation={"position": np.stack(numbers[:2], -1)},
        action=(row + seed) % 3,
        reward=numbers[2],
        terminated=row == 2,
        truncated=row == 7,
        next_observation={"position": np.stack(numbers[3:5], -1)},
        valid=row != 4,
        is_first=np.isin(row, [0, 1, 6, 9] if seed == 0 else [6, 9]) if is_first else None,
        extras={"value": numbers[5]},
        info={"row": row},
    )


def rows(steps):
    trees = "observation action next_observation extras info"
    return read(steps, f"{trees} reward terminated truncated valid is_first")


def use_steps(steps):
    return rows(steps.flatten()) | read(steps, "starts position interrupted")


def use_lanes(lanes):
    return rows(lanes), lanes.segment_ids, lanes.unpack(lanes.reward), lanes.pack(ROWS)


def use_history(history):
    episodes = [(run.start, run.stop) for run in history.episode_ranges]
    features = read(history, "observation_features actions rewards returns batch_sizes_tensor")
    moved = history.unpack(history.returns), history.pack(ROWS), history.trim().rewards
    return features, moved, np.array(episodes), history.discount_factor, history.valid


ROWS = jnp.arange(12).reshape(6, 2)


# Statistics


def moments(seed):
    steps = rollout(seed)
    return ja.RunningMoments.init({"position": np.zeros(2)}).update(steps.observation, steps.valid)


def use_moments(state):
    for seed in 2, 3:
        state = state.update(rollout(seed).observation, rollout(seed).valid)
    return read(state, "count mean variance"), state.normalize(rollout(4).observation)


def track(seed):
    return ja.EpisodeTracker.init(2).update(rollout(seed, is_first=True))


def use_tracker(tracker):
    tracker, first = tracker.update(rollout(2, is_first=True))
    return use_episodes(first), use_episodes(tracker.update(rollout(3))[1])


use_episodes = partial(read, names="returns lengths valid")


def scaled(seed):
    return ja.ReturnScaler.init(2).update(rollout(seed, is_first=True), 0.9)[0]


def use_scaler(scaler):
    scaler, rewards = scaler.update(rollout(2, is_first=True), 0.9)
    return rewards, read(scaler.moments, "count mean variance")


def team(seed):
    steps = rollout(seed, is_first=True)
    return steps.replace(reward=steps.observation["position"])


# Collectors


def reset(key, params):
    position = jax.random.uniform(key, (), jnp.float32)
    return {"position": position}, position


def step(key, state, action, params):
    stride = params["stride"] * action.astype(jnp.float32)
    position = state["position"] + stride + jax.random.uniform(key, (), jnp.float32, 0, 0.1)
    return {"position": position}, position, stride, position > 1.2, False, {"stride": stride}


def policy(state, timestep, key):
    action = jax.random.randint(key, timestep.valid.shape, 0, 2, jnp.int32)
    return state, action, use_timestep(timestep)


use_timestep = partial(
    read, names="observation is_first valid previous_action previous_reward info"
)


def walker():
    options = {"max_episode_steps": 4, "info_fn": lambda info: info}
    action_spec = specs.BoundedTensorSpec((), np.int32, 0, 1)
    return ja.envs.Collector(reset, step, 2, action_spec=action_spec, **options)


def gymnax_collector():
    return ja.envs.GymnaxCollector(importlib.import_module("gymnax").make("CartPole-v1")[0], 2)


def gymnasium_collector():
    env = importlib.import_module("gymnasium").make_vec("CartPole-v1", 2, max_episode_steps=4)
    return ja.envs.GymnasiumCollector(env)


def collected(collector, seed, params=None):
    return collector.collect(collector.init(jax.random.key(seed), params), policy, None, 7)[0]


def walked(seed):
    return collected(walker(), seed, {"stride": jnp.float32(0.3 + seed)})


def gymnax_state(seed):
    params = importlib.import_module("gymnax").make("CartPole-v1")[1]
    return collected(gymnax_collector(), seed, params.replace(max_steps_in_episode=4))


def collect(collector, state):
    state, _, steps = collector.collect(state, policy, None, 7)
    return rows(steps), use_timestep(state.timestep)


def use_gymnasium_state(state):
    # The environment holds the rest of the state, so bring a new one to the same point.
    collector = gymnasium_collector()
    collected(collector, 0)
    return collect(collector, state)


def evaluation(seed):
    options = {"max_steps": 9, "episodes_per_lane": 2, "env_params": {"stride": jnp.float32(0.3)}}
    return walker().evaluate(jax.random.key(seed), policy, None, **options)


def listed_run(seed):
    make = partial(importlib.import_module("gymnasium").make, "CartPole-v1")
    # Unwrapped, since Gymnasium's own wrappers do not unpickle in its later versions.
    collector = ja.envs.make_collector([make().unwrapped, make().unwrapped], max_episode_steps=4)
    return collector, collected(collector, seed)


def gymnasium_run(seed):
    collector = gymnasium_collector()
    return collector, collected(collector, seed)


def gymnax_run(seed):
    env = ja.envs.adapt(importlib.import_module("gymnax").make("CartPole-v1")[0])
    collector = ja.envs.make_collector(env, 2, max_episode_steps=4, action_repeat=2)
    return collector, collected(collector, seed)


def stacked_frames(seed):
    stack = ja.FrameStack(3, pad="edge")
    return stack, stack.init(walked(seed).timestep)


def use_frames(pair):
    stack, frames = pair
    return stack.push(frames, walked(2).timestep)


# Data sets


def dataset(seed):
    data = {"row": np.arange(7) + 10 * seed, "nothing": np.zeros((7, 0), np.float32)}
    return ja.ArrayDataset(data, 2, shuffle_key=jax.random.key(seed), repeat=True)


def padded_iterator(seed):
    data = ja.ArrayDataset(np.arange(5) + 10 * seed, 2, drop_remainder=False)
    return ja.get_next(ja.dataset_iterator(data))[0]


def batches(source):
    """Up to seven more, which crosses the ends of two epochs."""
    iterator, found = ja.dataset_iterator(source), []
    while len(found) < 7 and ja.has_next(iterator):
        iterator, batch = ja.get_next(iterator)
        found.append(batch)
    return jax.tree.map(lambda *x: np.stack(x), *found)


# Replay

UNIFORM = ja.ReplayBuffer(16, 2)
PRIORITISED = ja.ReplayBuffer(16, 2, priority_exponent=0.5)


def draw(buffer, state, seed):
    return buffer.sample(state, jax.random.key(seed), num_windows=12, length=3, before=1)


def prioritise(buffer, state, sample):
    if buffer.priority_exponent is None:
        return state
    return buffer.set_priorities(state, sample.indices, jnp.arange(1.0, 13.0))


def wrapped(buffer, seed):
    """Twelve rows in a ring of eight."""
    state = buffer.add(buffer.init(rollout(seed)), rollout(seed))
    state = buffer.add(state, rollout(seed + 1))
    return prioritise(buffer, state, draw(buffer, state, seed))


def use_sample(sample):
    return rows(sample.steps), sample.probabilities, sample.importance_weights(0.5)


def use_replay(buffer, state):
    before = draw(buffer, state, 2)
    # The add overwrites some of the drawn rows, whose priorities must then be skipped.
    state = prioritise(buffer, buffer.add(state, rollout(3)), before)
    return use_sample(before), use_sample(draw(buffer, state, 3)), buffer.can_sample(state, 14)


def use_indices(sample):
    state = PRIORITISED.add(wrapped(PRIORITISED, 0), rollout(3))
    after = draw(PRIORITISED, prioritise(PRIORITISED, state, sample), 3)
    return use_sample(sample), after.steps.reward, after.probabilities


def shared(exponent):
    return ja.ReplayBuffer(40, 2, priority_exponent=exponent, share_observations=True)


def transitions(buffer, state, seed):
    return buffer.sample_transitions(state, jax.random.key(seed), 12, discount=0.9, n=2, stack=2)


def use_transitions(batch):
    names = "observation action reward discount next_observation extras info valid probabilities"
    return read(batch, names), batch.importance_weights(0.5)


def use_shared(exponent, state):
    buffer = shared(exponent)
    before = transitions(buffer, state, 2)
    state = prioritise(buffer, buffer.add(state, rollout(3)), before)
    goals = buffer.sample_future(state, jax.random.key(3), before.indices, horizon=3)
    return use_transitions(transitions(buffer, state, 3)), goals, rows(buffer.to_steps(state))


def whole_windows(seed):
    state, options = wrapped(PRIORITISED, seed), {"num_windows": 12, "length": 3}
    return PRIORITISED.sample(state, jax.random.key(seed), **options, cross_episodes=True)


def write_back(sample):
    state, extras = wrapped(PRIORITISED, 0), {"value": sample.steps.reward}
    state = PRIORITISED.set_extras(state, sample.indices, extras, cross_episodes=True)
    return use_sample(sample), PRIORITISED.to_steps(state).extras


def host_replay():
    return ja.HostReplay(shared(0.5), rollout(0))


def write_snapshot(path):
    replay = host_replay()
    for seed in range(4):
        replay.add(rollout(seed), priorities=ROWS + seed)
    replay.save(path)


def use_snapshot(path):
    replay = host_replay()
    replay.restore(path)
    held = rows(replay.to_steps())
    replay.add(rollout(4))
    batch = replay.sample_transitions(jax.random.key(0), 12, discount=0.9, n=2, stack=2)
    return held, use_transitions(batch)


# Specs, and other static objects

SPECS = {
    "array": specs.ArraySpec((2,), np.int8, "cells"),
    "bounded_array": specs.BoundedArraySpec((2,), np.float64, [-1, 0], 2, "push"),
    "bounded_tensor": specs.BoundedTensorSpec((2,), np.int32, 1, [3, 5], "gears"),
    "tensor": specs.TensorSpec((), np.float16),
}
Arm = collections.namedtuple("Arm", "reach joints")
FILE_SPECS = SPECS | {"arm": Arm(specs.TensorSpec((None, 3)), [SPECS["tensor"], (), None])}


def use_specs(nest):
    return specs.map_specs(repr, nest), specs.sample_spec_nest(nest, seed=0, outer_dims=(3,))


def point_mass(seed):
    spec = distribution_spec.deterministic_distribution_from_spec(specs.TensorSpec((2,)))
    parts = spec.builder, spec.input_params_spec, spec.sample_spec
    return distribution_spec.DistributionSpec(*parts, loc=jnp.array([1.0, 2.0]) + seed)


def use_distribution(point):
    return point.sample((3,)), point.log_prob(jnp.array([1.0, 0.0]))


def use_distribution_spec(spec):
    nest = spec.input_params_spec, spec.sample_spec
    return use_distribution(spec.build_distribution()), specs.map_specs(repr, nest)


def use_structure(structure):
    nest, steps, spec = structure.unflatten(jax.tree.leaves((rollout(0), point_mass(0))))
    return use_specs(nest), steps.reward, use_distribution_spec(spec)


def use_squash(pair):
    squash, batch_shape = pair
    return jax.jit(squash.unflatten)(squash.flatten(ROWS)[0], batch_shape)


def missing_feature(_):
    try:
        return ja.pack_history(rollout(0), 0.9, features=["rewards"]).returns
    except ja.FeatureUnavailableError as error:
        return error


CASES = {
    "steps": Case(rollout, use_steps),
    "steps_with_is_first": Case(partial(rollout, is_first=True), use_steps),
    "lanes": Case(lambda seed: ja.to_lanes(rollout(seed), length=6, num_lanes=2), use_lanes),
    "history": Case(lambda seed: ja.pack_history(rollout(seed), 0.9 - seed / 2), use_history),
    "moments": Case(moments, use_moments),
    "tracker": Case(lambda seed: track(seed)[0], use_tracker),
    "episodes": Case(lambda seed: track(seed)[1], use_episodes),
    "collector_state": Case(walked, lambda state: collect(walker(), state)),
    "timestep": Case(lambda seed: walked(seed).timestep, use_timestep),
    "gymnax_state": Case(
        gymnax_state,
        lambda state: collect(gymnax_collector(), state),
        "gymnax_checkpoint",
        "gymnax",
    ),
    "gymnasium_state": Case(
        lambda seed: gymnasium_run(seed)[1], use_gymnasium_state, None, "gymnasium"
    ),
    "gymnasium_run": Case(gymnasium_run, lambda run: collect(*run), None, "gymnasium"),
    "dataset": Case(dataset, batches),
    "iterator": Case(lambda seed: ja.get_next(ja.dataset_iterator(dataset(seed)))[0], batches),
    "padded_iterator": Case(padded_iterator, batches),
    "uniform_replay": Case(partial(wrapped, UNIFORM), partial(use_replay, UNIFORM)),
    "prioritised_replay": Case(partial(wrapped, PRIORITISED), partial(use_replay, PRIORITISED)),
    "replay_sample": Case(
        lambda seed: draw(PRIORITISED, wrapped(PRIORITISED, seed), seed), use_indices
    ),
    "replay_buffer": Case(
        lambda _: PRIORITISED, lambda buffer: use_replay(buffer, wrapped(buffer, 0)), None
    ),
    "squash": Case(lambda _: (ja.BatchSquash(2), ja.flatten_batch(ROWS, 2)[1]), use_squash),
    "specs": Case(lambda _: SPECS, use_specs),
    "distribution_spec": Case(point_mass, use_distribution_spec),
    "deterministic": Case(lambda seed: point_mass(seed).build_distribution(), use_distribution),
    "structure": Case(
        lambda _: jax.tree.structure((SPECS, rollout(0), point_mass(0))), use_structure, None
    ),
    "error": Case(missing_feature, str, None),
    "scaler": Case(scaled, use_scaler),
    "team_tracker": Case(
        lambda seed: ja.EpisodeTracker.init(2, (2,)).update(team(seed))[0],
        lambda tracker: use_episodes(tracker.update(team(2))[1]),
    ),
    "evaluation": Case(evaluation, partial(read, names="returns lengths valid info")),
    "listed_run": Case(listed_run, lambda run: collect(*run), None, "gymnasium"),
    "shared_replay": Case(lambda seed: wrapped(shared(None), seed), partial(use_shared, None)),
    "prioritised_shared_replay": Case(
        lambda seed: wrapped(shared(0.5), seed), partial(use_shared, 0.5)
    ),
    "shared_buffer": Case(
        lambda _: shared(0.5), lambda buffer: use_shared(0.5, wrapped(buffer, 0)), None
    ),
    "transitions": Case(
        lambda seed: transitions(PRIORITISED, wrapped(PRIORITISED, seed), seed), use_transitions
    ),
    "whole_windows": Case(whole_windows, write_back),
    "gymnax_run": Case(gymnax_run, lambda run: collect(*run), None, "gymnax"),
    "frame_stack": Case(stacked_frames, use_frames, None),
}


def leaves(value):
    """`arrays`, less the objects that are no pytrees."""
    return {path: x for path, x in arrays(value).items() if x.dtype != object}


def public_callables():
    """By public path. A pickle of a `partial` or of a setting names the module that defines one."""
    modules = [ja, ja.data, ja.envs, specs, specs.array_spec, specs.tensor_spec]
    modules += [specs.bandit_spec_utils, distribution_spec]
    found = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    # A type alias is callable too, but nobody pickles one.
    return {path: x for path, x in found.items() if callable(x) and not get_origin(x)}


def write_minari(dataset_id):
    steps = rollout(0)
    successor = {"position": np.roll(steps.observation["position"], -1, 0)}
    ja.data.to_minari(
        steps.replace(next_observation=successor, extras=None, info=None),
        dataset_id,
        observation_spec={"position": specs.TensorSpec((2,))},
        action_spec=specs.BoundedTensorSpec((), np.int32, 0, 2),
    )


def use_minari(dataset_id):
    chunks = ja.data.stream_minari(dataset_id, capacity=6)
    return rows(ja.data.from_minari(dataset_id)), [chunk.reward for chunk in chunks]


def write_appended(dataset_id, data_format):
    """Two writers in turn, the second of which appends. Each stores `info`."""
    options = {
        "observation_spec": specs.TensorSpec(()),
        "action_spec": specs.BoundedTensorSpec((), np.int32, 0, 1),
        "data_format": data_format,
    }
    for seed in range(2):
        state = walker().init(jax.random.key(seed), {"stride": jnp.float32(0.3)})
        steps = walker().collect(state, policy, None, 7)[2].replace(extras=None)
        with ja.data.MinariWriter(dataset_id, append=bool(seed), **options) as writer:
            writer.add(steps)


def use_appended(dataset_id):
    return rows(ja.data.from_minari(dataset_id, info=True))
