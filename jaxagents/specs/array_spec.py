"""The host side, with NumPy arrays and NumPy generators.

It also holds `ArraySpec`, `BoundedArraySpec`, `is_bounded`, `is_discrete` and `is_continuous`,
which are those of `jaxagents.specs`.
"""

from collections.abc import Sequence

import numpy as np

from jaxagents._core.errors import mistake
from jaxagents._core.types import PyTree, Tree
from jaxagents.specs import bounds, nests
from jaxagents.specs.classes import ArraySpec, BoundedArraySpec, Spec, conforms_exactly
from jaxagents.specs.nests import OuterDims, is_bounded, is_continuous, is_discrete
from jaxagents.specs.sampling import Generator, sample_on_host

__all__ = [
    "ArraySpec",
    "BoundedArraySpec",
    "add_outer_dims_nest",
    "assert_arrays_spec_nest",
    "check_arrays_nest",
    "is_bounded",
    "is_continuous",
    "is_discrete",
    "sample_bounded_spec",
    "sample_spec_nest",
]


def sample_bounded_spec(spec: Spec, rng: Generator) -> np.ndarray:
    """One uniform NumPy draw, both ends included.

    Args:
        spec: One bounded spec.
        rng: A NumPy `Generator` or `RandomState`.
    """
    nests.check_bounded(spec)
    return sample_spec_nest(spec, rng)


def sample_spec_nest(structure: PyTree, rng: Generator, outer_dims: OuterDims = ()) -> PyTree:
    """Draws NumPy arrays in the specs' own dtypes, within their bounds or the dtype's finite range.

    Args:
        structure: A nest of specs.
        rng: A NumPy `Generator` or `RandomState`.
        outer_dims: Batch axes to put before each spec's shape.

    Examples:
        >>> import numpy as np
        >>> from jaxagents.specs import array_spec
        >>> spec = array_spec.BoundedArraySpec((2,), np.int64, [1, 5], [1, 5])
        >>> array_spec.sample_spec_nest(spec, np.random.default_rng(0), outer_dims=(2,)).tolist()
        [[1, 5], [1, 5]]
    """
    return sample_on_host(structure, rng, outer_dims)


def check_arrays_nest(arrays: PyTree, spec: PyTree) -> bool:
    """Whether the structures match and each leaf passes `ArraySpec.check_array`.

    Args:
        arrays: A nest of values, with no batch axes.
        spec: A nest of specs. A leaf that is no spec gives False.
    """
    faults: list[Exception] = []
    leaves = nests.beside(spec, arrays, "arrays", report=faults.append)
    verdicts = [conforms_exactly(leaf, array, path) for path, leaf, array in leaves]
    return not faults and all(verdicts)


def assert_arrays_spec_nest(arrays: PyTree, spec: PyTree) -> None:
    """`check_arrays_nest`, but raising at the first fault.

    Args:
        arrays: A nest of values, with no batch axes.
        spec: A nest of specs.

    Raises:
        ValueError: A value is missing, has no spec or does not fit its spec.
        TypeError: A container is of the wrong type, or a leaf of `spec` is no spec.
    """
    for path, leaf, array in nests.beside(spec, arrays, "arrays"):
        if not conforms_exactly(leaf, array, path):
            found = f"a {type(array).__name__}"
            if hasattr(array, "dtype"):
                found = f"shape {array.shape}, dtype {array.dtype}: {bounds.show(np.array(array))}"
            fix = "specs.validate allows batch axes and Python numbers, and lists every fault."
            raise ValueError(mistake(path, leaf, found, fix))


def add_outer_dims_nest(structure: Tree, outer_dims: Sequence[int | None]) -> Tree:
    """The specs with more leading dimensions. Each keeps its class, name and bounds.

    Args:
        structure: A nest of specs.
        outer_dims: A list or tuple of sizes, where `None` is an unknown one.
    """
    if not isinstance(outer_dims, list | tuple):
        fix = "Write one dimension as (n,)."
        raise ValueError(mistake("outer_dims", "a list or a tuple", repr(outer_dims), fix))
    outer = nests.as_outer_dims(outer_dims)
    return nests.map_named(lambda _, spec: spec.replace(shape=outer + spec.shape), structure)
