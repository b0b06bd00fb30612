import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja

PADDED, VALID = jnp.array([1, 2, 3, 6, np.nan, 9]), jnp.arange(6) < 4


def test_padding_is_left_out():
    assert ja.masked_mean(PADDED, VALID) == 3
    expected = np.array([-2, -1, 0, 3, 0, 0]) / 3.5**0.5
    chex.assert_trees_all_close(ja.standardize(PADDED, VALID), expected, atol=1e-6)
    moments = ja.RunningMoments.init(0.0).update(PADDED, VALID)
    assert (moments.count, moments.mean, moments.variance) == (4, 3, 3.5)
    value, grad = jax.value_and_grad(ja.masked_mean)(jnp.array([1, 2, np.nan]), jnp.arange(3) < 2)
    assert (value, grad.tolist()) == (1.5, [0.5, 0.5, 0])


@pytest.mark.parametrize("count", [0, 1, 4])
def test_few_rows_stay_finite(count):
    valid = jnp.arange(6) < count

    def everything(x):
        moments = ja.RunningMoments.init(0.0).update(x, valid)
        return (
            ja.masked_mean(x, valid)
            + (ja.standardize(x, valid) ** 3).sum()
            + moments.normalize(1.0)
        )

    chex.assert_tree_all_finite(jax.value_and_grad(everything)(PADDED))


def test_a_constant_standardizes_to_zero():
    assert abs(ja.standardize(jnp.full(1001, 1234.567), jnp.ones(1001, bool))).max() < 1e-3


def test_narrow_types_sum_in_float32():
    assert ja.masked_mean(jnp.ones(1001, jnp.bfloat16), np.ones(1001, bool)) == 1
    assert ja.masked_mean(np.full(9, 200, np.uint8), np.ones(9, bool)) == 200


def test_running_moments_equal_numpy(x64):
    rng = np.random.default_rng(0)
    data = {
        "far": rng.normal(1e4, 1, (20, 8, 3, 2)),
        "pixel": rng.integers(256, size=(20, 8, 3), dtype=np.uint8),
    }
    valid = rng.random((20, 8, 3)) < 0.7
    valid[[0, 5]] = False
    moments = ja.RunningMoments.init(jax.tree.map(lambda x: x[0, 0, 0], data))
    moments, _ = jax.lax.scan(lambda m, x: (m.update(*x), None), moments, (data, valid))
    for name, x in data.items():
        mean, variance = x[valid].mean(0), x[valid].var(0)
        np.testing.assert_allclose(moments.mean[name], mean, rtol=1e-6)
        np.testing.assert_allclose(moments.variance[name], variance, rtol=1e-3)
        np.testing.assert_allclose(
            moments.normalize(data)[name], (x - mean) / variance**0.5, atol=1e-2
        )


def test_shapes_are_never_broadcast():
    moments = ja.RunningMoments.init({"x": np.zeros(3)})
    with pytest.raises(ValueError, match=r"x\['x'\].*\(5, 3\)"):
        moments.normalize({"x": np.zeros((5, 1))})
    with pytest.raises(ValueError, match="valid"):
        moments.update({"x": np.zeros((5, 5, 3))}, np.ones(5, bool))
    with pytest.raises(ValueError, match="like valid"):
        ja.masked_mean(np.zeros(5), np.ones((5, 1), bool))


@jax.jit
def after_each(moments, batches):
    return jax.lax.scan(lambda m, x: (m.update(x), None), moments, batches)[0]


@pytest.mark.parametrize(
    ("seen", "mean", "shift", "growth"),
    [(1e5, 100, 0.3, 1), (1e5, 1000, -0.3, 2), (3e7, 0, 0, 1), (3e7, 100, 5, 3), (2e8, -7, 0, 20)],
)
@pytest.mark.optimized
def test_moments_follow_the_data_late_in_a_run(seen, mean, shift, growth):
    rng = np.random.default_rng(0)
    x = (mean + shift + 1.3 * growth * rng.standard_normal((500_000, 1))).astype(np.float32)
    start = ja.RunningMoments(*map(jnp.float32, (seen, mean, 1.69)))
    found, count = after_each(start, x), seen + len(x)
    right = (seen * mean + x.sum(dtype=float)) / count
    variance = (seen * (1.69 + (mean - right) ** 2) + ((x - right) ** 2).sum(dtype=float)) / count
    assert float(found.count) == pytest.approx(count, rel=1e-7)
    assert float(found.mean) == pytest.approx(right, rel=1e-6, abs=1e-8)
    assert float(found.variance) == pytest.approx(variance, rel=1e-6)


@pytest.mark.slow
@pytest.mark.optimized
def test_moments_are_right_after_sixty_million_single_rows():
    rng, moments, sums = np.random.default_rng(0), ja.RunningMoments.init(np.zeros(3)), 0
    for _ in range(60):
        noise = rng.random(10**6, np.float32)
        x = np.stack([noise < 0.01, noise, 100 + noise], 1, dtype=np.float32)
        moments = after_each(moments, x)
        sums += np.stack([x.sum(0, float), np.square(x, dtype=float).sum(0)])
    mean, square = sums / 6e7
    assert moments.count == 6e7
    np.testing.assert_allclose(moments.mean, mean, rtol=1e-5)
    np.testing.assert_allclose(moments.variance, square - mean**2, rtol=1e-5)


def test_moments_follow_a_constant():
    start = ja.RunningMoments(*map(jnp.float32, (5e5, 100, 0)))
    found = after_each(start, np.full((500_000, 1), 100.3, np.float32))
    assert float(found.mean) == pytest.approx(100.15, rel=1e-6)


def test_a_tiny_variance_survives_the_first_update():
    moments = ja.RunningMoments.init(0.0).update(np.array([-1e-6, 1e-6]))
    assert float(moments.variance) == pytest.approx(1e-12, rel=1e-5)


@pytest.mark.parametrize("count", [2, 2.0, np.float64(2)])
def test_moments_may_be_set_with_plain_numbers(count):
    moments = ja.RunningMoments.init(np.zeros(3)).replace(count=count, mean=3, variance=np.ones(3))
    assert moments.normalize(np.full((1, 3), 4)).tolist() == [[1] * 3]
    moments = moments.update(np.ones((2, 3)))
    assert (moments.count, *moments.mean, *moments.variance) == (4, *[2] * 3, *[1.5] * 3)


def test_moments_have_gradients():
    def variance(x):
        return ja.RunningMoments.init(0.0).update(x[:1]).update(x[1:]).variance

    x = jnp.array([0.1, 0.7, 2.3])
    chex.assert_trees_all_close(jax.grad(variance)(x), jax.grad(jnp.var)(x), atol=1e-6)


def test_normalize_clips_after_it_scales():
    moments = ja.RunningMoments.init(0.0).replace(mean=1, variance=4)
    x = jnp.array([-99, -1, 4, 99, np.nan])
    np.testing.assert_array_equal(moments.normalize(x, clip=2), [-2, -1, 1.5, 2, np.nan])
    assert np.isnan(moments.normalize(np.array([np.inf, -np.inf]), clip=2)).all()
    traced = jax.jit(lambda clip: moments.normalize(x, clip=clip))
    assert traced(1.0)[:4].tolist() == [-1, -1, 1, 1] and np.isnan(traced(-1.0)).all()
    for clip in (-1, np.nan, [1, 2]):
        with pytest.raises(ValueError, match="clip"):
            moments.normalize(x, clip=clip)


BLOWN_UP = [np.nan, np.inf, -np.inf, 1e30]  # The last one's square overflows.


@pytest.mark.parametrize("bad", BLOWN_UP)
def test_moments_leave_out_a_row_that_is_not_finite(bad):
    rng = np.random.default_rng(0)
    data = {"pose": rng.normal(3, 2, (4, 6, 2, 3)), "speed": rng.normal(size=(4, 6))}
    data["speed"][0] = data["speed"][2, 4] = data["pose"][1, 3, 0, 2] = bad
    used = np.ones((4, 6), bool)
    used[0] = used[2, 4] = used[1, 3] = False
    start = ja.RunningMoments.init(jax.tree.map(lambda x: np.zeros(x.shape[2:]), data))
    moments = after_each(start, data)
    assert float(moments.count) == used.sum()
    for name, x in data.items():
        np.testing.assert_allclose(moments.mean[name], x[used].mean(0), rtol=1e-5)
        np.testing.assert_allclose(moments.variance[name], x[used].var(0), rtol=1e-5)
        scaled = moments.normalize(data, clip=5)[name]
        np.testing.assert_array_equal(np.isfinite(scaled), abs(x) < 99)


@pytest.mark.parametrize("bad", BLOWN_UP)
def test_standardize_leaves_out_a_number_that_is_not_finite(bad):
    x = np.array([[1, 4], [bad, 6], [3, 11], [bad, bad]])
    expected = np.stack([[-1, np.nan, 1], (x[:3, 1] - 7) / x[:3, 1].std()], 1)
    found = ja.standardize({"x": x}, np.arange(4) < 3)["x"]
    np.testing.assert_allclose(found, [*expected, [0, 0]], rtol=1e-5)


def test_a_bad_row_on_one_device_spoils_no_other():
    x = np.array([[1, np.nan, 2], [3, 6, np.inf]])

    def pooled(x):
        moments = ja.RunningMoments.init(0.0).update(x, axis_name="i")
        return moments, ja.standardize(x, np.ones(3, bool), axis_name="i")

    moments, scaled = jax.jit(jax.vmap(pooled, axis_name="i"))(x)
    np.testing.assert_allclose([moments.count, moments.variance], [[4, 4], [3.5, 3.5]])
    np.testing.assert_allclose(scaled, np.where(np.isfinite(x), x - 3, np.nan) / 3.5**0.5)


def test_a_bad_row_reaches_no_other_rows_gradient():
    @jax.jit
    @jax.grad
    def gradient(x):
        rows = np.ones(len(x), bool)
        steps = ja.Steps(None, None, x, ~rows)
        scaled = ja.RunningMoments.init(0.0).update(x).normalize(x), ja.standardize(x, rows)
        scaled += (ja.ReturnScaler.init(1).update(steps, 0.5)[1],)
        return sum((y[:3] ** 3).sum() for y in scaled)

    expected = [*gradient(np.array([1.0, 2, 6])), 0, 0]
    np.testing.assert_allclose(gradient(np.array([1, 2, 6, np.nan, np.inf])), expected, rtol=1e-5)
