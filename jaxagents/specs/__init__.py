"""What arrays look like: their shapes, dtypes and bounds."""

from jaxagents.specs.classes import ArraySpec, BoundedArraySpec, BoundedTensorSpec, TensorSpec
from jaxagents.specs.features import spec_features
from jaxagents.specs.nests import (
    is_bounded,
    is_continuous,
    is_discrete,
    is_spec,
    map_specs,
    outer_rank,
)
from jaxagents.specs.sampling import sample_masked, sample_spec_nest, zero_spec_nest
from jaxagents.specs.transforms import from_spec

__all__ = [
    "ArraySpec",
    "BoundedArraySpec",
    "BoundedTensorSpec",
    "TensorSpec",
    "from_spec",
    "is_bounded",
    "is_continuous",
    "is_discrete",
    "is_spec",
    "map_specs",
    "outer_rank",
    "sample_masked",
    "sample_spec_nest",
    "spec_features",
    "zero_spec_nest",
]
