"""TF-Agents' `array_spec`: the host side, with NumPy arrays and NumPy generators."""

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
    """One uniform NumPy draw from a bounded spec, both ends included."""
    nests.check_bounded(spec)
    return sample_spec_nest(spec, rng)


def sample_spec_nest(structure: PyTree, rng: Generator, outer_dims: OuterDims = ()) -> PyTree:
    """Draws each leaf uniformly within its bounds, or the finite range of its dtype.

    Examples:
        >>> spec = BoundedArraySpec((2,), np.int64, [1, 5], [1, 5])
        >>> sample_spec_nest(spec, np.random.default_rng(0), outer_dims=(2,)).tolist()
        [[1, 5], [1, 5]]
    """
    return sample_on_host(structure, rng, outer_dims)


def check_arrays_nest(arrays: PyTree, spec: PyTree) -> bool:
    """Whether the structures match and each leaf passes `check_array`. No batch axes.

    A leaf of `spec` that is no spec gives False.
    """
    faults: list[Exception] = []
    leaves = nests.beside(spec, arrays, "arrays", report=faults.append)
    verdicts = [conforms_exactly(leaf, array, path) for path, leaf, array in leaves]
    return not faults and all(verdicts)


def assert_arrays_spec_nest(arrays: PyTree, spec: PyTree) -> None:
    """Raises at the first leaf that `check_arrays_nest` objects to.

    A container of the wrong type, or a leaf of `spec` that is no spec, is a `TypeError`.
    """
    for path, leaf, array in nests.beside(spec, arrays, "arrays"):
        if not conforms_exactly(leaf, array, path):
            found = f"a {type(array).__name__}"
            if hasattr(array, "dtype"):
                found = f"shape {array.shape}, dtype {array.dtype}: {bounds.show(np.array(array))}"
            fix = "specs.validate allows batch axes and Python numbers, and lists every fault."
            raise ValueError(mistake(path, leaf, found, fix))


def add_outer_dims_nest(structure: Tree, outer_dims: Sequence[int | None]) -> Tree:
    """Puts a list or tuple of dimensions before each shape, keeping family, name and bounds."""
    if not isinstance(outer_dims, list | tuple):
        fix = "Write one dimension as (n,)."
        raise ValueError(mistake("outer_dims", "a list or a tuple", repr(outer_dims), fix))
    outer = nests.as_outer_dims(outer_dims)
    return nests.map_named(lambda _, spec: spec.replace(shape=outer + spec.shape), structure)
