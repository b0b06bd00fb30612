"""Every public function gives the same from NumPy arrays, on a mesh, and without jit."""

import inspect
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from jaxagents import specs
from tests.oracles import random_steps

KEY = jax.random.key(0)
SPEC = specs.BoundedTensorSpec((3,), np.float32, [-9, -8, -7], 9)


def targets(steps):
    r, v = steps.reward, steps.observation[..., 0]
    common = dict(next_values=v, discount=0.9, terminated=steps.terminated, truncated=None)
    return (
        ja.discounted_returns(r, **common, valid=steps.valid),
        ja.lambda_returns(r, lambda_=0.5, **common),
        ja.gae(r, values=v, lambda_=0.5, **common, active=v > 0),
        ja.vtrace(r, values=v, ratios=abs(v), **common),
        ja.retrace(r, q_values=v, ratios=abs(v), **common),
        ja.n_step_returns(r, n=2, **common),
    )


def members(steps):
    lane = jax.tree.map(lambda x: np.asarray(x)[:, 0], steps)
    return (
        steps.episode_index,
        (steps.is_first, steps.starts, steps.position, steps.interrupted, steps.ends),
        (steps.flatten(), steps.with_successors(), steps.replace(extras=steps.reward)),
        ja.Steps.from_episodes([lane, lane], capacity=9),
        ja.Steps.from_flat(lane.observation, lane.action, lane.reward, lengths=[4]),
    )


def packing(steps):
    history = ja.pack_history(steps, 0.9, next_values=steps.reward, observation_spec=SPEC)
    packed = history.pack(steps.observation)
    parallel = ja.pack_history(steps, 0.9, method="parallel").returns
    return history.trim().returns, packed, history.unpack(like(steps, packed)), parallel


def lanes(steps):
    lanes = ja.to_lanes(steps, length=4)
    packed = lanes.pack(steps.observation)
    return lanes, lanes.segment_ids, packed, lanes.unpack(like(steps, packed))


def windows(steps):
    drawn = ja.sample_windows(KEY, steps, num_windows=3, length=2)
    return drawn, ja.n_step_transition(steps.replace(next_observation=steps.observation), 0.9)


def replay(steps, exponent=None):
    buffer = ja.ReplayBuffer(8, 2, priority_exponent=exponent)
    state = like(steps, buffer.add(buffer.init(steps), steps))
    sample = like(steps, buffer.sample(state, KEY, num_windows=3, length=2))
    if exponent:
        state = buffer.set_priorities(state, sample.indices, sample.probabilities)
    return buffer.add(state, steps), sample, sample.importance_weights(), buffer.can_sample(state)


def shared_replay(steps):
    buffer = ja.ReplayBuffer(20, 2, share_observations=True)
    state = buffer.load(steps.replace(next_observation=steps.observation, extras=steps.reward))
    state = like(steps, state)
    batch = like(steps, buffer.sample_transitions(state, KEY, 3, discount=0.9, n=2, stack=2))
    goals = buffer.sample_future(state, KEY, batch.indices, horizon=2, clip=True, stack=2)
    state = like(steps, buffer.add(state, like(steps, buffer.to_steps(state)), lanes=[1, 0]))
    return (
        batch,
        goals,
        buffer.windows(state, np.arange(3), length=2, before=1, pad="edge"),
        buffer.to_steps(buffer.set_extras(state, batch.indices, batch.reward[None])),
    )


def statistics(steps):
    x, valid = steps.observation, steps.valid
    moments = like(steps, ja.RunningMoments.init(np.zeros(3)).update(x, valid))
    tracker, _ = like(steps, ja.EpisodeTracker.init(2).update(steps))
    plain = ja.masked_mean(x, valid), ja.standardize(x, valid)
    scaled = like(steps, ja.ReturnScaler.init(2)).update(steps, 0.9)
    return plain, moments.update(x), moments.normalize(x, clip=1), tracker.update(steps), scaled


def networks(steps):
    def cell(carry, x):
        return carry + x, carry

    x, flags = steps.observation, {"is_first": steps.terminated, "valid": steps.valid}
    return (
        ja.successor_values(lambda seen: 2 * seen, steps.replace(next_observation=x), x),
        ja.unroll(cell, x[0], x, initial_carry=np.zeros(3), **flags),
        ja.unroll_successors(cell, x[0], x, x),
        ja.attention_mask(**flags, memory=1, window=2),
        ja.unroll_packed(cell, np.zeros(3), like(steps, ja.pack_history(steps, 0.9))),
    )


def actions(steps):
    keys = specs.BoundedTensorSpec((2,), np.int8, 1, [1, 2])
    head, x = ja.ActionHead({"keys": keys, "stick": SPEC}, squash=True), steps.observation
    outputs = like(steps, jnp.concatenate([x, x], -1))
    mask = {"keys": (x[..., :1] > -9, x[..., 1:] > 0), "stick": None}
    choice = like(steps, head(outputs, log_scale=x[..., :1] / 9, mask=mask))
    action, draw = like(steps, choice.sample(KEY))
    greedy = ja.ActionHead(keys).epsilon_greedy(x, 1 / (1 + x[..., 0] ** 2))
    even = ja.ActionHead(keys).epsilon_greedy(x, 1.0)
    numbers = choice.log_prob(draw), choice.entropy(KEY), choice.kl(head(outputs))
    return numbers, choice.mode(), head.draw_of(action), greedy.sample(KEY), even.entropy()


def stacking(steps):
    stack, seen = ja.FrameStack(3, pad="edge"), steps.observation
    now = ja.envs.TimeStep(seen[0], steps.terminated[0], steps.valid[0], None, None, None)
    frames = like(steps, stack.push(like(steps, stack.init(now)), now))
    return frames, stack.apply(frames, like(steps, steps.replace(next_observation=seen)))


def squashing(steps):
    flat, shape = ja.flatten_batch(steps, 2)
    squash = ja.BatchSquash(2)
    return ja.unflatten_batch(like(steps, flat), shape), squash.unflatten(*squash.flatten(steps))


def batches(steps):
    dataset = ja.ArrayDataset(steps.reward, 2, shuffle_key=KEY)
    iterator, batch = ja.get_next(like(steps, ja.dataset_iterator(dataset)))
    shuffled = ja.minibatches(KEY, steps, 2, axis=1), ja.minibatches(KEY, steps, 2, batch_dims=2)
    return shuffled, batch, ja.has_next(iterator), list(iterator)


def collection(steps):
    def step(key, x, action, params):
        return x + 1, x, action, x > 1, False, {}

    spec = specs.TensorSpec(())
    collector = ja.envs.Collector(lambda *_: (0.0, 0.0), step, 2, action_spec=spec)
    state = collector.init(KEY)
    return collector.collect(state, lambda s, *_: (s, s, None), steps.reward[0], 4)[2]


def spec_values(steps):
    x = steps.observation
    specs.validate(SPEC, x)
    return (
        (specs.contains(SPEC, x), specs.outer_rank(SPEC, x), specs.spec_features(SPEC, x)),
        (specs.clip(SPEC, x), specs.scale_to_unit(SPEC, x), specs.scale_from_unit(SPEC, x)),
        specs.sample_masked(specs.BoundedTensorSpec((), np.int32, 0, 2), x > -9, KEY),
        ja.function_in_tf1(jnp.sum)(x),
    )


def like(steps, tree):
    """States and results are on the host too, where the steps are."""
    return jax.device_get(tree) if isinstance(steps.reward, np.ndarray) else tree


def priorities(steps):
    return replay(steps, 0.5)


USES = [targets, members, packing, lanes, windows, replay, priorities, statistics, networks]
USES += [shared_replay, actions, stacking, squashing, batches, collection, spec_values]


# For these, sharded lanes need `shard_map` or auto axes.
BY_SHARD = [replay, priorities, shared_replay, squashing, batches, collection]
CASES = [(use, way) for use in USES for way in ("NumPy", "replicated", "no jit")]
CASES += [(use, "sharded") for use in USES if use not in BY_SHARD]


@pytest.mark.parametrize(("use", "way"), CASES)
@pytest.mark.slow
def test_the_same_whichever_way(use, way, request):
    if way in ("replicated", "sharded"):
        request.getfixturevalue("on_cpu")  # Where the mesh is.
    given = steps = random_steps(0, (4, 2), end=0.2, hole=0)
    if way == "NumPy":
        given = jax.device_get(steps)
    elif way != "no jit":
        mesh = jax.make_mesh((2,), ("lanes",), devices=jax.devices("cpu")[:2])
        axes = jax.P(None, "lanes") if way == "sharded" else jax.P()
        given = jax.device_put(steps, jax.NamedSharding(mesh, axes))
    with jax.disable_jit(way == "no jit"):
        found = use(given)
    chex.assert_trees_all_close(*jax.device_get((found, use(steps))), atol=1e-5)


def test_no_function_is_left_out():
    source = "".join(map(inspect.getsource, USES))
    functions = {name for name in ja.__all__ if inspect.isfunction(getattr(ja, name))}
    assert functions - set(re.findall(r"ja\.(\w+)\(", source)) == {"restore"}  # It reads files.
