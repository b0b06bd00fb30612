import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxagents import specs
from jaxagents.specs import BoundedArraySpec, BoundedTensorSpec, TensorSpec

SMALL = BoundedTensorSpec((2,), np.int8, 0, 10)
THREE = BoundedTensorSpec((), np.int32, 0, 2)
UNIT = BoundedTensorSpec((), np.float32, 0, 1)
LOW, HIGH = np.array([0, 2]), np.array([2, 6])
VALUES = np.array([[[1, 2]], [[4, 5]], [[2, 0]]])


def test_clip_is_exact_between_any_two_integer_types():
    for source, target in itertools.product(["int8", "uint8", "int32", "uint32"], repeat=2):
        given, held = np.iinfo(source), np.iinfo(target)
        low, high = [held.min, held.max - 1, 3], [held.min + 1, held.max, 9]
        values = np.array([[given.min] * 3, [5] * 3, [given.max] * 3], source)
        found = specs.clip(BoundedTensorSpec((3,), target, low, high), values)
        assert found.dtype == target
        assert found.tolist() == np.clip(values.astype(np.int64), low, high).tolist()


def test_clip_of_floats():
    values = jnp.array([-1, 0, 0.5, 1, np.inf, np.nan])
    np.testing.assert_array_equal(specs.clip(UNIT, values), [0, 0, 0.5, 1, 1, np.nan])
    np.testing.assert_array_equal(specs.clip(TensorSpec(()), values), values)
    gradient = jax.grad(lambda x: specs.clip(UNIT, x).sum())(values[:5])
    assert gradient.tolist() == [0, 1, 1, 1, 0]
    with pytest.raises(TypeError, match=r"values\['a'\].*Round them"):
        specs.clip({"a": THREE}, {"a": 1.5})
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        specs.clip(SMALL, np.zeros((2, 1), np.int8))


def test_scaling_equals_interpolation(x64):
    rng = np.random.default_rng(0)
    low, high = np.sort(rng.normal(size=(2, 6)) * 10, axis=0)
    spec = {"a": BoundedTensorSpec((6,), np.float64, low, high)}
    unit = np.vstack([-np.ones(6), np.ones(6), rng.uniform(-1, 1, (20, 6))])
    real = np.stack([np.interp(unit[:, i], [-1, 1], [low[i], high[i]]) for i in range(6)], 1)
    atol = 1e-12 if x64 else 1e-4
    found = jax.jit(specs.scale_from_unit)(spec, {"a": unit})
    chex.assert_trees_all_close(found, {"a": real}, atol=atol)
    assert specs.contains(spec, found)
    back = jax.jit(specs.scale_to_unit)(spec, {"a": real})
    chex.assert_trees_all_close(back, {"a": unit}, atol=atol)
    slope = jax.grad(lambda x: specs.scale_from_unit(spec, {"a": x})["a"].sum())(unit[:3])
    chex.assert_trees_all_close(slope, np.tile((high - low) / 2, (3, 1)), atol=atol)


def test_scaling_of_pixels_points_and_strays():
    pixel, pixels = BoundedArraySpec((), np.uint8), np.arange(256, dtype=np.uint8)
    back = specs.scale_from_unit(pixel, specs.scale_to_unit(pixel, pixels))
    chex.assert_trees_all_equal(back, pixels, strict=True)
    point = BoundedTensorSpec((), np.float32, 3, 3)
    assert jax.value_and_grad(specs.scale_to_unit, 1)(point, 3.0) == (0, 0)
    assert specs.scale_to_unit(UNIT, 2.0) == 3 and specs.scale_from_unit(UNIT, np.inf) == 1
    assert np.isnan(specs.scale_from_unit(UNIT, np.nan))
    with pytest.raises(ValueError, match="found NaN"):
        specs.scale_from_unit(pixel, np.nan)


@pytest.mark.parametrize("scale", [specs.scale_to_unit, specs.scale_from_unit])
@pytest.mark.parametrize(
    "spec",
    [
        TensorSpec(()),
        BoundedTensorSpec((), np.float32, 0, np.inf),
        BoundedTensorSpec((), np.float32, -3.4e38, 3.4e38),
        BoundedArraySpec((), np.float16, 0),
        BoundedTensorSpec((), np.int32, 2**30, 2**30 + 2),
    ],
)
def test_scaling_needs_real_bounds(scale, spec):
    with pytest.raises(ValueError, match=r"spec of values\['a'\]: expected bounds"):
        scale({"a": spec}, {"a": 0.0})


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("dtype", ["int16", "float16"])
def test_bounds_line_up_with_the_last_axes(run, dtype, x64):
    spec = BoundedTensorSpec((2,), dtype, LOW, HIGH)
    clipped = np.clip(VALUES, LOW, HIGH).astype(dtype)
    unit = 2 * (VALUES - LOW) / (HIGH - LOW) - 1
    np.testing.assert_array_equal(run(specs.clip)(spec, VALUES), clipped, strict=True)
    np.testing.assert_array_equal(run(specs.scale_to_unit)(spec, VALUES), unit)
    np.testing.assert_array_equal(run(specs.scale_from_unit)(spec, unit), clipped, strict=True)
    assert run(specs.contains)(spec, clipped)
    assert not run(specs.contains)(spec, VALUES.astype(dtype))
