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


@pytest.mark.parametrize(
    ("spec", "values", "verdict"),
    [
        (SMALL, [300, 0], False),
        (SMALL, [256, 0], False),  # It would wrap to 0.
        (SMALL, np.array([300, 0]), False),
        (SMALL, [10, 0], True),
        (SMALL, np.zeros((4, 3, 2), np.int8), True),
        (SMALL, np.zeros((0, 2), np.int8), True),
        (SMALL, np.zeros(2, np.int16), False),
        (SMALL, np.zeros((2, 3), np.int8), False),
        (SMALL, [[1, 2], [3]], False),
        (SMALL, None, False),
        (THREE, 1.5, False),
        (THREE, 2, True),
        (UNIT, np.nan, False),
        (UNIT, np.float32(np.nan), False),
        (UNIT, 1, True),
        (BoundedTensorSpec((), np.float32, 0, 0.1), 0.1, True),
        (TensorSpec((None,)), np.array([np.nan, np.inf], np.float32), True),
        (TensorSpec((), np.uint8), -1, False),
        (TensorSpec((), np.float16), 1e6, False),
        (BoundedArraySpec((), np.int64), np.int64(5), True),
        (BoundedArraySpec((), np.float64), np.float64(np.inf), False),
        (BoundedTensorSpec((), np.float64, 0, np.inf), np.float64(np.inf), True),
        ({"a": UNIT, "b": None}, {"a": 0.5, "b": None}, True),
        ({"a": UNIT}, {"a": 0.5, "b": 0.5}, False),
        ({"a": UNIT}, 0.5, False),
        (UNIT, {"a": 0.5}, False),
        ([UNIT, UNIT], (0.5, 0.5), False),
        ([UNIT, UNIT], [np.zeros(2, np.float32), np.zeros(3, np.float32)], False),
    ],
)
def test_contains_and_validate_agree(spec, values, verdict, x64):
    assert specs.contains(spec, values).item() is verdict
    assert jax.jit(specs.contains)(spec, values).item() is verdict
    if verdict:
        specs.validate(spec, values)
    else:
        with pytest.raises(ValueError, match="don't fit the spec"):
            specs.validate(spec, values)


def test_host_values_are_judged_before_any_narrowing():
    assert not specs.contains(BoundedArraySpec((), np.int64, 0, 10), np.int64(2**40 + 5))
    assert not specs.contains(THREE, 2**70) and not specs.contains(THREE, "1")
    assert not specs.contains(UNIT, np.float64(0.5))
    top = BoundedArraySpec((2,), np.uint64, [0, 2**63 + 1], [0, 2**63 + 1])
    assert specs.contains(top, [0, 2**63 + 1]) and not specs.contains(top, [0, 2**63 + 2])


def test_validate_lists_every_fault():
    spec = {"fine": UNIT, "gone": UNIT, "high": SMALL, "kind": [THREE], "shape": SMALL}
    values = {
        "extra": 0,
        "fine": np.zeros(2, np.float32),
        "high": np.array([[0, 1], [11, 12]], np.int8),
        "kind": [np.zeros(2, np.float32)],
        "shape": np.zeros((2, 3), np.int8),
    }
    with pytest.raises(ValueError) as caught:
        specs.validate(spec, values)
    lines = sorted(line.strip() for line in str(caught.value).splitlines()[1:])
    starts = [
        "values['extra']: expected nothing",
        "values['gone']: expected BoundedTensorSpec",
        "values['high']: expected a value from 0 to 10, found 11 at [1, 0] (2 of 4",
        "values['kind'][0]: expected dtype int32, found float32",
        "values['shape']: expected shape (2,) after any batch axes, found (2, 3)",
    ]
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts


def test_misuse_of_the_checks():
    with pytest.raises(TypeError, match=r"host only.*specs\.contains"):
        jax.jit(specs.validate)(UNIT, 0.5)
    with pytest.raises(TypeError, match="expected an ArraySpec or a TensorSpec"):
        specs.contains(np.zeros(2), SMALL)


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
