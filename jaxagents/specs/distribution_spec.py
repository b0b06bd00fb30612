"""How to build another library's distribution from a network's outputs.

For a policy's own distribution over actions, `jaxagents.ActionHead` is simpler.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import as_array
from jaxagents._core.errors import mistake
from jaxagents._core.pytrees import pytree
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents.specs.classes import Spec
from jaxagents.specs.nests import map_beside
from jaxagents.specs.sampling import Seed

__all__ = [
    "DistributionSpec",
    "deterministic_distribution_from_spec",
    "nested_distributions_from_specs",
]

_TRACEABLE = jax.Array | np.ndarray | np.floating | float


@pytree
class DistributionSpec:
    """A builder of distributions, the spec of its inputs, and the spec of its samples.

    It is a pytree. Stored parameters that hold arrays or floats are its leaves, so they can be
    traced, mapped and differentiated; everything else is static. It checks nothing, and equals
    only itself.

    Args:
        builder: Any callable from keywords to a distribution, such as `distrax.Normal`.
        input_params_spec: Specs of the keywords that `build_distribution` is to be given.
        sample_spec: The spec of one sample.
        **distribution_parameters: Keywords to pass on every build.
    """

    _child_key = jax.tree_util.DictKey

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        pytree(cls)

    def __init__(
        self,
        builder: Callable[..., Any],
        input_params_spec: PyTree,
        sample_spec: PyTree,
        **distribution_parameters: object,
    ) -> None:
        self._builder = builder
        self._input_params_spec = input_params_spec
        self._sample_spec = sample_spec
        self._parameters = distribution_parameters
        # The leaves are chosen once, here: JAX may later put objects of any type in their place.
        self._traced = tuple(
            name
            for name, value in sorted(distribution_parameters.items())
            if any(isinstance(x, _TRACEABLE) for x in jax.tree.leaves(value))
        )

    @property
    def builder(self) -> Callable[..., Any]:
        """The callable that makes the distribution."""
        return self._builder

    @property
    def input_params_spec(self) -> PyTree:
        """Specs of the keywords that `build_distribution` is to be given."""
        return self._input_params_spec

    @property
    def sample_spec(self) -> PyTree:
        """The spec of one sample."""
        return self._sample_spec

    @property
    def distribution_parameters(self) -> dict[str, Any]:
        """The stored keywords."""
        return self._parameters

    def build_distribution(self, **distribution_parameters: object) -> Any:
        """Calls the builder.

        Args:
            **distribution_parameters: Keywords for it, which override the stored ones.
        """
        return self.builder(**{**self._parameters, **distribution_parameters})

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(builder={self.builder}, "
            f"input_params_spec={self.input_params_spec}, sample_spec={self.sample_spec})"
        )

    @property
    def _child_names(self) -> tuple[str, ...]:
        return tuple(name for name in self._traced if name in self._parameters)

    def _flatten(self) -> tuple[list[Any], Any]:
        static = dict(self._parameters)
        children = [static.pop(name) for name in self._child_names]
        fields = vars(self) | {"_parameters": static}
        del fields["_builder"], fields["_traced"]
        leaves, structure = jax.tree.flatten(fields)
        # Each leaf is paired with its type, or the jit cache would take 1 and True for the same.
        typed = tuple((type(leaf), leaf) for leaf in leaves)
        return children, (self.builder, self._child_names, structure, typed)

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Self:
        builder, names, structure, typed = static
        spec = object.__new__(cls)
        vars(spec).update(structure.unflatten([leaf for _, leaf in typed]))
        spec._builder, spec._traced = builder, names
        spec._parameters.update(zip(names, children, strict=True))
        return spec


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Deterministic:
    """A point mass at `loc`, element by element, with the usual methods of a distribution."""

    loc: ArrayLike

    def sample(self, sample_shape: int | Sequence[int] = (), seed: Seed | None = None) -> jax.Array:
        """`loc`, repeated to `sample_shape + loc.shape`. It needs no seed."""
        loc = self.mode()
        return jnp.broadcast_to(loc, (*np.atleast_1d(sample_shape).tolist(), *loc.shape))

    def mode(self) -> jax.Array:
        """`loc`."""
        return jnp.asarray(as_array(self.loc, "loc"))

    mean = mode

    def prob(self, value: ArrayLike) -> jax.Array:
        """1 where `value` equals `loc`, and 0 elsewhere."""
        # As in any distribution, `value` may have sample axes and a dtype of its own.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return (self.mode() == as_array(value, "value")).astype(float)

    def log_prob(self, value: ArrayLike) -> jax.Array:
        """0 where `value` equals `loc`, and minus infinity elsewhere."""
        return jnp.log(self.prob(value))

    def entropy(self) -> jax.Array:
        """Zeros shaped like `loc`."""
        return jnp.zeros(self.mode().shape)


def deterministic_distribution_from_spec(spec: Spec) -> DistributionSpec:
    """The spec of a point mass, which needs no library of distributions.

    Args:
        spec: The spec of its one parameter, `loc`, and of its samples.

    Returns:
        A spec whose distributions have `loc`, `sample`, `mode`, `mean`, `prob`, `log_prob` and
        `entropy`. The last three are element by element.

    Examples:
        >>> from jaxagents.specs import TensorSpec, distribution_spec
        >>> point = distribution_spec.deterministic_distribution_from_spec(TensorSpec((2,)))
        >>> point.build_distribution(loc=[1.0, 2.0]).sample().tolist()
        [1.0, 2.0]
    """
    return DistributionSpec(Deterministic, {"loc": spec}, spec)


def nested_distributions_from_specs(specs: PyTree, parameters: PyTree) -> PyTree:
    """Builds a nest of distributions.

    Args:
        specs: A nest of `DistributionSpec`.
        parameters: Nested alike, with a dict of keywords for each spec.
    """

    def build(path: str, spec: DistributionSpec, keywords: Any) -> Any:
        if not isinstance(keywords, Mapping):
            raise TypeError(mistake(path, "a dict of keywords", type(keywords).__name__))
        return spec.build_distribution(**keywords)

    return map_beside(build, specs, parameters, "parameters", kind=DistributionSpec)
