"""Array bounds beside batch axes, and mixed dtypes, under the suite's strict promotion."""

import jax
import numpy as np
import pytest

from jaxagents import specs
from jaxagents.specs import BoundedTensorSpec, TensorSpec, distribution_spec

both_ways = pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])
LOW, HIGH = np.array([0, 2]), np.array([2, 6])
VALUES = np.array([[[1, 2]], [[4, 5]], [[2, 0]]])


@both_ways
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


@both_ways
def test_a_point_mass_takes_sample_axes_and_other_dtypes(run, x64):
    spec = distribution_spec.deterministic_distribution_from_spec(TensorSpec((2,), np.int32))
    point = spec.build_distribution(loc=np.int32([1, 5]))
    found = run(lambda x: point.log_prob(x))(np.float32([[1, 5.5], [0, 5]]))
    assert found.tolist() == [[0, -np.inf], [-np.inf, 0]]
