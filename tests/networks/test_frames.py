"""`FrameStack` beside a NumPy loop, the replay's stacks, Gymnasium's and ALE's."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.envs import scripted
from tests.oracles import random_steps

KEY = jax.random.key(0)
PADS = ["zeros", "edge"]


def timestep(observation, is_first, valid):
    return ja.envs.TimeStep(observation, is_first, valid, None, None, None)


def looped(frames, steps, pad):
    """Both stacks of each row, from a list of frames for each lane."""
    steps, size = jax.device_get(steps), frames.shape[1]
    stacks = np.zeros((2, *steps.shape, *frames.shape[1:]), frames.dtype)
    for lane, held in enumerate(map(list, frames)):
        for t, seen in enumerate(steps.observation[:, lane]):
            valid = steps.valid[t, lane]
            if steps.is_first[t, lane]:
                held = [seen if pad == "edge" and valid else np.zeros_like(seen)] * size
            if valid:
                held.append(seen)
                stacks[:, t, lane] = held[-size:], [*held, steps.next_observation[t, lane]][-size:]
    return stacks


def holey(size, length=30):
    """Frames, and steps with NaN in their holes, whose episodes may start anywhere."""
    steps = random_steps(0, (length, 4), hole=0.25, first=0.15)
    frames = np.random.default_rng(1).normal(size=(4, size, 3)).astype(steps.observation.dtype)
    return frames, steps.replace(next_observation=steps.observation + 1)


@pytest.mark.parametrize("pad", PADS)
@pytest.mark.parametrize(("size", "length"), [(1, 30), (4, 30), (4, 2), (4, 0)])
def test_push_and_apply_are_the_loop(size, length, pad, x64):
    stack, (frames, steps) = ja.FrameStack(size, pad=pad), holey(size, length)
    due, stacked = looped(frames, steps, pad), stack.apply(frames, jax.device_get(steps))
    np.testing.assert_array_equal(stacked.observation, due[0], strict=True)
    np.testing.assert_array_equal(stacked.next_observation, due[1], strict=True)

    rows = timestep(steps.observation, steps.is_first, steps.valid)
    _, pushed = jax.lax.scan(lambda held, row: (stack.push(held, row),) * 2, frames, rows)
    valid = np.asarray(steps.valid)
    np.testing.assert_array_equal(np.asarray(pushed)[valid], due[0][valid])
    assert np.isfinite(pushed).all()


@pytest.mark.parametrize("pad", PADS)
def test_it_maps_over_lanes_and_differentiates(pad):
    stack, (frames, steps) = ja.FrameStack(4, pad=pad), holey(4)
    by_lane = jax.jit(jax.vmap(stack.apply, (0, 1), 1))(frames, steps)
    chex.assert_trees_all_equal(by_lane, stack.apply(frames, steps))
    now = timestep(steps.observation[0], steps.is_first[0], steps.valid[0])
    chex.assert_trees_all_equal(jax.vmap(stack.init)(now), stack.init(now))
    chex.assert_trees_all_equal(jax.vmap(stack.push)(frames, now), stack.push(frames, now))

    def energy(scale):
        scaled = steps.replace(observation=steps.observation + scale, next_observation=None)
        stacked = stack.apply(frames, scaled)
        assert stacked.next_observation is None
        return (stacked.observation**2).sum()

    slope = (energy(1.0) - energy(-1.0)) / 2  # Exact for a quadratic.
    np.testing.assert_allclose(jax.grad(energy)(0.0), slope, rtol=1e-3)


@pytest.mark.parametrize(("pad", "due"), [("zeros", [0, 0, 7]), ("edge", [7, 7, 7])])
def test_a_stack_made_in_mid_episode_starts_there_and_keeps_its_type(pad, due):
    stack, now = ja.FrameStack(3, pad=pad), timestep(jnp.full(1, 7), [False], [True])
    frames = stack.init(now)
    assert stack.push(frames, now).tolist() == [due]
    assert jax.typeof(frames) == jax.typeof(stack.push(frames, now))


def rollouts(collector, stack, lengths, view=lambda x: x, params=None):
    """The steps as collected, and those of `view` stacked, whose extras the policy acted on."""

    def policy(frames, now, key):
        frames = stack.push(frames, now.replace(observation=view(now.observation)))
        drawn = ja.specs.sample_spec_nest(collector.action_spec, key, now.valid.shape)
        return frames, drawn, frames

    state, parts = collector.init(KEY, params), []
    frames = stack.init(state.timestep.replace(observation=view(state.timestep.observation)))
    for length in lengths:
        state, later, steps = collector.collect(state, policy, frames, length)
        both = {x: jax.vmap(view)(getattr(steps, x)) for x in ("observation", "next_observation")}
        parts.append(jax.device_get((steps, stack.apply(frames, steps.replace(**both)))))
        frames = later
    steps, stacked = jax.tree.map(lambda *x: np.concatenate(x), *parts)
    assert_equal_where(steps.valid, stacked.observation, stacked.extras)
    assert steps.is_first[1:].any()
    return steps, stacked


def assert_equal_where(valid, *trees):
    chex.assert_trees_all_equal(*jax.tree.map(lambda x: x[valid], trees), strict=True)


def assert_stacks_are_its_own(env, pad, lengths):
    """`env` stacks four frames. Ours gets the newest alone, and must rebuild the rest."""
    collector, stack = ja.envs.make_collector(env), ja.FrameStack(4, pad=pad)
    own, ours = rollouts(collector, stack, lengths, view=lambda x: x[:, -1])
    assert_equal_where(own.valid, ours, own)
    return own


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize(("pad", "theirs"), [("zeros", "zero"), ("edge", "reset")])
def test_stacks_are_those_of_gymnasium(pad, theirs, mode):
    gym = pytest.importorskip("gymnasium")

    def make():
        env = gym.make("CartPole-v1", max_episode_steps=16)
        return gym.wrappers.FrameStackObservation(env, 4, padding_type=theirs)

    env = gym.vector.SyncVectorEnv([make] * 2, autoreset_mode=mode)
    own = assert_stacks_are_its_own(env, pad, [1] * 40 + [20] * 3)
    assert own.terminated.any() and own.truncated.any()
    assert own.valid.all() == (mode == "SameStep")


@pytest.mark.suites
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_stacks_are_those_of_ale(mode):
    from ale_py.vector_env import AtariVectorEnv

    env = AtariVectorEnv("breakout", 2, autoreset_mode=mode, num_threads=1)
    assert assert_stacks_are_its_own(env, "zeros", [50] * 8).terminated.any()


@pytest.mark.parametrize("pad", PADS)
@pytest.mark.parametrize("source", ["JAX", "filler", "lost lives"])
def test_stacks_of_a_pytree_are_the_replays(source, pad):
    if source == "filler":
        env = pytest.importorskip("gymnasium").vector.SyncVectorEnv([scripted.gymnasium_env] * 2)
        collector, params = ja.envs.make_collector(env), None
    else:
        spec, params = scripted.ACTION_SPEC, True
        collector = ja.envs.Collector(scripted.reset, scripted.step, 2, action_spec=spec)
    stack = ja.FrameStack(3, pad=pad)
    steps, stacked = rollouts(collector, stack, [5] * 6, params=params)
    steps = steps.replace(extras=np.arange(60).reshape(30, 2))
    if source == "lost lives":
        steps = steps.replace(terminated=steps.terminated | (steps.extras % 3 == 0))
        frames = jax.tree.map(lambda x: x[0], stacked.observation)
        stacked = jax.device_get(stack.apply(frames, steps))

    buffer = ja.ReplayBuffer(120, 2, share_observations=source != "JAX")
    batch = buffer.sample_transitions(buffer.load(steps), KEY, 900, discount=1, stack=3, pad=pad)
    rows = np.divmod(np.asarray(batch.extras), 2)
    assert batch.valid.all() and len(np.unique(batch.extras)) == steps.valid.sum()
    ours = jax.tree.map(lambda x: x[rows], (stacked.observation, stacked.next_observation))
    chex.assert_trees_all_equal(ours, (batch.observation, batch.next_observation))


def test_mistakes_are_named():
    stack, (frames, steps) = ja.FrameStack(4), holey(4)
    now = timestep(steps.observation[0], steps.is_first[0], steps.valid[0])
    for wrong, message in [
        (frames[:, :3], r"frames: expected float32\[4, 4, 3\], a stack of 4.*\[4, 3, 3\].*init"),
        (frames[:1], r"found float32\[1, 4, 3\]"),
        (frames.astype(np.float16), "found float16"),
        ({"x": frames}, r"frames: expected the structure of .*an extra \['x'\]"),
        (None, "frames: expected the structure"),
    ]:
        with pytest.raises(ValueError, match=message):
            stack.push(wrong, now)
        with pytest.raises(ValueError, match=message):
            stack.apply(wrong, steps)
    for call, error, message in [
        (lambda: ja.FrameStack(0), ValueError, "size: expected at least 1"),
        (lambda: ja.FrameStack(4.0), TypeError, "size: expected an int"),
        (lambda: ja.FrameStack(4, pad="reset"), ValueError, "pad.*'zeros', 'edge'"),
        (lambda: stack.init(now.observation), TypeError, r"a TimeStep.*state\.timestep"),
        (lambda: stack.init(now.replace(valid=True)), ValueError, r"timestep\.valid.*\(4,\)"),
        (lambda: stack.init(now.replace(is_first=[0, 1, 2, 3])), ValueError, "is_first.*0 and 1"),
        (lambda: stack.init(now.replace(observation=np.ones(3))), ValueError, "observation.*4,"),
        (lambda: stack.apply(frames, now), TypeError, "steps: expected Steps"),
        (lambda: stack.apply(frames, stack.apply(frames, steps)), ValueError, "unstacked"),
        (
            lambda: stack.apply(frames, steps.replace(next_observation=steps.observation > 0)),
            ValueError,
            "next_observation: expected float32",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
