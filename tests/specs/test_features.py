import collections

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxagents import specs
from jaxagents.specs import BoundedTensorSpec, TensorSpec, array_spec, spec_features
from jaxagents.specs.features import plain_features

SPEC = {
    "speed": TensorSpec((2, 2), np.float16),
    "gear": BoundedTensorSpec((), np.int64, -1, 2),
    "dials": BoundedTensorSpec((3,), np.int16, [0, 5, -3], [1, 5, 1]),
    "grid": BoundedTensorSpec((2, 2), np.uint32, [[0], [7]], [[2], [9]]),
    "pixels": BoundedTensorSpec((2,), np.uint8, 0, 3),
    "on": TensorSpec((), bool),
    "void": BoundedTensorSpec((0,), np.int32, 0, 3),
}


def slow_features(values, index, hot):
    row = []
    for key in sorted(SPEC):
        spec = SPEC[key]
        for at in np.ndindex(spec.shape):
            value = values[key][index + at]
            if key in hot:
                ends = getattr(spec, "minimum", 0), getattr(spec, "maximum", 1)
                low, high = (int(np.broadcast_to(x, spec.shape)[at]) for x in ends)
                row += [float(int(value) == option) for option in range(low, high + 1)]
            else:
                row.append(float(value))
    return row


@pytest.mark.parametrize(
    ("one_hot", "hot", "batch"),
    [
        (None, {"gear", "dials", "grid"}, (3, 2)),
        (False, set(), (3, 2)),
        (True, {"gear", "dials", "grid", "pixels", "on"}, ()),
        (
            dict.fromkeys(SPEC) | {"pixels": True, "grid": False},
            {"gear", "dials", "pixels"},
            (3, 2),
        ),
    ],
)
def test_features_equal_a_slow_loop(one_hot, hot, batch, x64):
    values = array_spec.sample_spec_nest(SPEC, np.random.default_rng(0), batch)
    expected = np.reshape([slow_features(values, i, hot) for i in np.ndindex(batch)], (*batch, -1))

    def features(values):
        return spec_features(SPEC, values, one_hot=one_hot)

    for found in features(values), jax.jit(features)(values):
        assert found.dtype == (np.float64 if x64 else np.float32)
        np.testing.assert_array_equal(found, expected)
    assert specs.outer_rank(SPEC, values) == len(batch)


def test_no_rows_keep_their_columns():
    assert spec_features(SPEC, specs.zero_spec_nest(SPEC, (0,))).shape == (0, 31)


def test_order_follows_the_spec_and_not_the_values():
    spec = {"a": TensorSpec(()), "b": TensorSpec(())}
    assert spec_features(spec, collections.OrderedDict(b=2.0, a=1.0)).tolist() == [1, 2]


def test_one_float_leaf_costs_only_a_reshape():
    for features in lambda x: spec_features(TensorSpec((2, 3)), x), plain_features:
        program = jax.make_jaxpr(features)(jnp.zeros((5, 2, 3)))
        assert [step.primitive.name for step in program.eqns] == ["reshape"]


@pytest.mark.parametrize("bad", [3, -1, 65537, 1.5, np.nan])
def test_a_value_outside_its_one_hot_is_never_a_number(bad):
    spec = {"a": BoundedTensorSpec((2,), np.int16, 0, 2), "b": TensorSpec(())}
    values = {"a": np.array([[0, 2], [1, bad]]), "b": np.array([7.0, 8.0])}
    with pytest.raises(ValueError, match=rf"values\['a'\].*from 0 to 2, found {bad}"):
        spec_features(spec, values)
    found = jax.jit(spec_features)(spec, values)
    np.testing.assert_array_equal(found, [[1, 0, 0, 0, 0, 1, 7], [np.nan] * 6 + [8]])


def test_width_does_not_depend_on_x64(x64):
    spec = BoundedTensorSpec((), np.int64, 2**31 - 2, 2**31 + 1)
    assert spec_features(spec, np.int64(2**31 - 1)).tolist() == [0, 1, 0, 0]


def test_gradients_reach_float_leaves():
    spec = [BoundedTensorSpec((), np.int32, 0, 1), TensorSpec(())]
    assert jax.grad(lambda x: spec_features(spec, [1, x]) @ jnp.array([1.0, 2, 3]))(0.5) == 3


def test_the_widest_one_hot():
    assert spec_features(BoundedTensorSpec((), np.int32, 1, 65536), 65536)[-1] == 1
    for wide in BoundedTensorSpec((2,), np.int32, 0, 32768), specs.BoundedArraySpec((2,), np.int64):
        with pytest.raises(ValueError, match=r"values\['id'\].*65,536 columns.*one_hot=False"):
            spec_features({"id": wide}, {"id": np.zeros(2, np.int32)})


@pytest.mark.parametrize(
    ("spec", "values", "one_hot", "error", "message"),
    [
        (None, None, None, TypeError, "nest of specs"),
        (TensorSpec((3,)), np.zeros((3, 2)), None, ValueError, r"shape \(3,\).*found \(3, 2\)"),
        ([TensorSpec(())] * 2, [np.ones(2), np.ones(3)], None, ValueError, r"\[1\].*batch axes"),
        ({"a": TensorSpec(())}, {}, None, ValueError, r"values\['a'\].*found nothing"),
        ({"a": TensorSpec(())}, np.zeros(2), None, TypeError, "expected a dict"),
        (TensorSpec(()), 1.0, True, ValueError, "bounded integer"),
        ([TensorSpec((), np.int32)], [1], True, ValueError, "bounded integer"),
        ({"a": TensorSpec(())}, {"a": 1.0}, {"b": False}, ValueError, "one_hot"),
        (TensorSpec(()), 1.0, "no", TypeError, "one_hot"),
        (TensorSpec((), np.complex64), 1j, None, TypeError, "real numbers"),
        (TensorSpec((), np.int64), np.int64(2**40), None, ValueError, "fit int32"),
    ],
)
def test_bad_input(spec, values, one_hot, error, message):
    with jax.enable_x64(False), pytest.raises(error, match=message):
        spec_features(spec, values, one_hot=one_hot)


def test_without_a_spec_every_leaf_is_flattened_and_cast():
    values = {"b": np.array([True, False]), "a": np.arange(8).reshape(2, 2, 2)}
    chex.assert_trees_all_equal(
        plain_features(values), jnp.array([[0.0, 1, 2, 3, 1], [4, 5, 6, 7, 0]]), strict=True
    )
