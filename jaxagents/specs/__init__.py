"""What arrays look like: their shapes, dtypes and bounds."""

from jaxagents.specs import array_spec, bandit_spec_utils, distribution_spec, tensor_spec
from jaxagents.specs.checking import contains, validate
from jaxagents.specs.classes import ArraySpec, BoundedArraySpec, BoundedTensorSpec, Spec, TensorSpec
from jaxagents.specs.conversions import (
    from_dm_env,
    from_gymnasium,
    from_gymnax,
    to_dm_env,
    to_gymnasium,
    to_gymnax,
)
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
from jaxagents.specs.scaling import clip, scale_from_unit, scale_to_unit
from jaxagents.specs.tensor_spec import from_spec

__all__ = [
    "ArraySpec",
    "BoundedArraySpec",
    "BoundedTensorSpec",
    "Spec",
    "TensorSpec",
    "array_spec",
    "bandit_spec_utils",
    "clip",
    "contains",
    "distribution_spec",
    "from_dm_env",
    "from_gymnasium",
    "from_gymnax",
    "from_spec",
    "is_bounded",
    "is_continuous",
    "is_discrete",
    "is_spec",
    "map_specs",
    "outer_rank",
    "sample_masked",
    "sample_spec_nest",
    "scale_from_unit",
    "scale_to_unit",
    "spec_features",
    "tensor_spec",
    "to_dm_env",
    "to_gymnasium",
    "to_gymnax",
    "validate",
    "zero_spec_nest",
]
