import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.oracles import METHODS, episode, packed_rows, random_steps, returns_of, runs_of

methods = pytest.mark.parametrize("method", METHODS)


def check_against_the_loop(steps, method, next_values=None):
    history = ja.pack_history(steps, 0.9, next_values=next_values, method=method)
    runs = runs_of(steps)
    rows, sizes = packed_rows(runs)

    def packed(x):
        x = np.asarray(x)
        out = np.zeros((steps.reward.size, *x.shape[steps.reward.ndim :]), x.dtype)
        for i, row in enumerate(rows):
            out[i] = x[row]
        return out

    assert history.batch_sizes == sizes
    assert history.batch_sizes_tensor.tolist() == sizes + [0] * (len(steps.reward) - len(sizes))
    assert (history.num_steps, history.num_episodes) == (len(rows), len(runs))
    np.testing.assert_array_equal(history.valid, packed(steps.valid))
    np.testing.assert_array_equal(history.actions, packed(steps.action), strict=True)
    np.testing.assert_array_equal(history.observation_features, packed(steps.observation))
    np.testing.assert_array_equal(history.rewards, packed(steps.reward).astype(np.float32))
    expected = packed(returns_of(steps, 0.9, next_values))
    np.testing.assert_allclose(history.returns, expected, atol=2e-5, equal_nan=False)
    flat, action = np.asarray(steps.flatten().action), np.asarray(steps.action)
    by_length = [[action[row] for row in run] for run in sorted(runs, key=len, reverse=True)]
    assert [flat[span].tolist() for span in history.episode_ranges] == by_length
    return history


@methods
@pytest.mark.parametrize("shape", [(37, 19), (1100,)])
@pytest.mark.optimized
def test_packing_equals_the_loop(shape, method, x64):
    odds = [(0.1, 0.1), (0.01, 0), (0, 0), (1, 0), (0.02, 0.7), (0.1, 1)]
    for seed, (end, hole) in enumerate(odds):
        steps = random_steps(seed, shape, end, hole, first=end / 2)
        next_values = np.random.default_rng(seed).normal(size=shape)
        next_values[~np.asarray(steps.interrupted)] = np.nan
        history = check_against_the_loop(steps, method, next_values)
    assert history.batch_sizes_tensor.dtype == (np.int64 if x64 else np.int32)
    assert history.observation_features.dtype == (np.float64 if x64 else np.float32)
    chex.assert_type([history.rewards, history.returns], np.float32)


@methods
@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0), (1,), (1, 5), (64, 2), (70_000,)])
def test_edge_shapes(shape, method):
    rare = 1e-5 if shape == (70_000,) else 0.1
    check_against_the_loop(random_steps(3, shape, rare, rare), method)


def test_no_episodes():
    history = ja.pack_history(ja.Steps.from_episodes([], capacity=2), 0.5)
    assert (history.batch_sizes, history.episode_ranges) == ([], [])
    chex.assert_shape(history.observation_features, (2, 0))


@methods
def test_the_order_is_pytorchs(method):
    torch = pytest.importorskip("torch")
    steps = random_steps(0, (37, 19))
    action = np.asarray(steps.action)
    runs = sorted(runs_of(steps), key=len, reverse=True)
    theirs = torch.nn.utils.rnn.pack_sequence(
        [torch.tensor([action[r] for r in run]) for run in runs]
    )
    ours = ja.pack_history(steps, 0.9, method=method).trim()
    assert ours.actions.tolist() == theirs.data.tolist()
    assert ours.batch_sizes_tensor.tolist() == theirs.batch_sizes.tolist()


@methods
def test_known_values(method):
    def pack(episodes, discount):
        return ja.pack_history(ja.Steps.from_episodes(episodes), discount, method=method)

    history = pack([episode(r) for r in ([1], [2, 3, 4], [], [5, 6])], 0.5)
    assert history.rewards.tolist() == [2, 5, 1, 3, 6, 4]
    assert history.batch_sizes == [3, 2, 1]
    assert history.returns.tolist() == [4.5, 8, 1, 5, 6, 4]
    whole = episode([1, 1, 1]).replace(reward=np.ones(3, np.int32))
    assert pack([whole], 0.5).returns.tolist() == [1.75, 1.5, 1]
    half = episode(np.ones(1000)).replace(reward=jnp.ones(1000, jnp.bfloat16))
    assert pack([half], 0.999).returns[0] == pytest.approx(632.3, abs=0.05)


def test_flattened_lanes_stay_apart():
    steps = ja.Steps(None, None, [[1, 10], [2, 20]], np.zeros((2, 2), bool)).flatten()
    history = ja.pack_history(steps, 1.0)
    assert history.unpack(history.returns).tolist() == [3, 2, 30, 20]


def test_one_trace_for_any_lengths_and_discount():
    chex.clear_trace_counter()
    pack = jax.jit(chex.assert_max_traces(ja.pack_history, 1))
    for lengths, sizes, discount in [
        ([3, 1], [2, 1, 1], 0.5),
        ([2, 2], [2, 2], 0.9),
        ([1, 1], [2], 1.0),
    ]:
        steps = ja.Steps.from_episodes([episode(np.ones(n)) for n in lengths], capacity=4)
        assert pack(steps, discount).batch_sizes == sizes


@pytest.mark.parametrize("method", [*METHODS, "auto"])
def test_vmap_over_seeds_and_discounts(method):
    rollouts, discounts = [random_steps(seed, (9, 4)) for seed in range(3)], jnp.array([0, 0.5, 1])
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *rollouts)

    def pack(steps, discount):
        return ja.pack_history(steps, discount, method=method)

    by_seed = jax.vmap(pack, (0, None))(stacked, 0.5)
    by_discount = jax.vmap(pack, (None, 0))(rollouts[0], discounts)
    for i in range(3):
        for mapped, alone in [
            (by_seed, pack(rollouts[i], 0.5)),
            (by_discount, pack(rollouts[0], discounts[i])),
        ]:
            np.testing.assert_array_equal(mapped.actions[i], alone.actions)
            np.testing.assert_array_equal(mapped.valid[i], alone.valid)
            np.testing.assert_allclose(mapped.returns[i], alone.returns, atol=1e-6)
    with pytest.raises(ValueError, match="one history"):
        _ = by_seed.batch_sizes


@methods
@pytest.mark.parametrize("discount", [0.0, 0.9])
def test_gradients_are_right_with_nan_in_the_padding(method, discount):
    steps = random_steps(0, (20, 3), hole=0.3)

    def loss(observation, reward, discount):
        changed = steps.replace(observation=observation, reward=reward)
        history = ja.pack_history(changed, discount, method=method)
        return (history.observation_features**2).sum() + history.returns.sum()

    grads = jax.jit(jax.grad(loss, (0, 1, 2)))(steps.observation, steps.reward, discount)
    by_reward = np.where(
        steps.valid, (1 - discount ** (np.asarray(steps.position) + 1.0)) / (1 - discount), 0
    )
    above, below = (returns_of(steps, discount + h).sum() for h in (1e-6, -1e-6))
    expected = (np.nan_to_num(2 * steps.observation), by_reward, (above - below) / 2e-6)
    chex.assert_trees_all_close(grads, expected, rtol=1e-4)


@methods
def test_a_nan_stays_in_its_episode(method):
    episodes = [episode(np.ones(700)), episode([np.nan, np.inf]), episode(np.ones(9))]
    history = ja.pack_history(ja.Steps.from_episodes(episodes), 0.9, method=method)
    assert np.flatnonzero(~np.isfinite(history.unpack(history.returns))).tolist() == [700, 701]


def test_a_spec_encodes_observations_and_padding_stays_zero():
    spec = {
        "cell": ja.specs.BoundedArraySpec((), np.int32, 1, 3),
        "x": ja.specs.ArraySpec((), float),
    }
    observation = {"cell": np.array([3, 0, 1]), "x": np.array([0.5, np.nan, 2])}
    steps = ja.Steps(observation, None, np.ones(3), [0, 0, 0], valid=[1, 0, 1])
    features = ja.pack_history(steps, 1, observation_spec=spec).observation_features
    assert features.tolist() == [[0, 0, 1, 0.5], [1, 0, 0, 2], [0, 0, 0, 0]]
    assert ja.pack_history(steps, 1).observation_features.tolist() == [[3, 0.5], [1, 2], [0, 0]]


def test_unpack_undoes_pack():
    steps = random_steps(1, (9, 4))
    history = ja.pack_history(steps, 0.5)
    tree = {"o": steps.observation, "v": steps.valid}
    expected = {"o": np.nan_to_num(steps.observation), "v": steps.valid}
    chex.assert_trees_all_equal(jax.jit(lambda h: h.unpack(h.pack(tree)))(history), expected)
    chex.assert_trees_all_equal(history.trim().unpack(history.trim().pack(tree)), expected)
    with pytest.raises(ValueError, match=r"tree\['o'\].*\(9, 4\)"):
        history.pack({"o": np.zeros((4, 9))})


def test_features_equality_and_the_view():
    steps = random_steps(1, (9, 4))
    history, some = ja.pack_history(steps, 0.9), ja.pack_history(steps, 0.9, features=["rewards"])
    assert some.features == ("rewards",)
    for name in ["returns", "actions", "observation_features", "batch_sizes", "batch_sizes_tensor"]:
        with pytest.raises(ja.FeatureUnavailableError, match="features="):
            getattr(some, name)
    assert isinstance(history, ja.PackedHistoryFeaturesView)
    assert not hasattr(some, "returns")
    assert history.discount_factor == 0.9
    assert (history == jax.jit(ja.pack_history)(steps, 0.9)) is True
    assert history == history.trim()
    assert len(history.trim().returns) == history.num_steps
    others = [some, ja.pack_history(steps, 0.5), ja.pack_history(random_steps(2, (9, 4)), 0.9), 3]
    others.append(ja.pack_history(steps.replace(action=steps.action + 1), 0.9))
    assert not any(history == other for other in others)
    assert f"num_steps={history.num_steps}" in repr(history)
    other = jax.devices("cpu")[-1]
    assert ja.pack_history(steps, 0.9, device=other).device == other


@pytest.mark.parametrize(
    "read",
    [lambda h: h.batch_sizes, lambda h: h.episode_ranges, lambda h: h.device, lambda h: h.trim()],
)
def test_host_only_members_say_so(read):
    with pytest.raises(TypeError, match="host only"):
        jax.jit(read)(ja.pack_history(episode([1]), 0.5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"discount_factor": 1.01}, r"discount_factor.*\[0, 1\]"),
        ({"discount_factor": jnp.array(-0.1)}, r"discount_factor.*\[0, 1\]"),
        ({"discount_factor": np.nan}, r"discount_factor.*\[0, 1\]"),
        ({"discount_factor": np.ones(2)}, "discount_factor.*scalar"),
        ({"next_values": np.ones((2, 1))}, "next_values.*Drop the last axis"),
        ({"features": ["reward"]}, "features.*'reward'"),
        ({"method": "fast"}, "method"),
        ({"observation_spec": ja.specs.ArraySpec((2,), float)}, "observation_spec"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        ja.pack_history(episode([1, 2]), **{"discount_factor": 0.5} | arguments)
