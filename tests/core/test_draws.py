import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxagents._core import devices, draws


@pytest.mark.parametrize("limit", [0, 1, 7, 65_537, 900_000_000, 2**31 - 1])
def test_a_draw_is_the_limit_times_a_64_bit_fraction(limit, monkeypatch):
    words = np.random.default_rng(0).integers(2**32, size=(2, 3000), dtype=np.uint32)
    words[:, :4] = [[0, 0, 2**32 - 1, 2**32 - 1], [0, 2**32 - 1, 0, 2**32 - 1]]
    monkeypatch.setattr(draws, "philox_bits", lambda key, shape: jnp.asarray(words))
    with jax.default_device(jax.devices("cpu")[0]):
        found = draws.uniform_below(jax.random.key(0), jnp.int32(limit), 3000)
    assert found.tolist() == [(high << 32 | low) * limit >> 64 for high, low in words.T.tolist()]


@pytest.mark.parametrize("method", ["sequential", "parallel"], ids=["CPU", "accelerator"])
def test_the_low_end_of_a_long_span_is_not_favoured(method, monkeypatch):
    monkeypatch.setattr(draws, "dispatch", lambda _, *args: devices.dispatch(method, *args))
    limit, count = 900_000_000, 400_000
    found = np.asarray(draws.uniform_below(jax.random.key(0), jnp.int32(limit), count))
    shares = np.bincount(found // (limit // 10)) / count
    np.testing.assert_allclose(shares, np.full(10, 0.1), atol=0.002)  # Four deviations.
