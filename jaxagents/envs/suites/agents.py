"""What the adapters of suites with several agents share."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax

from jaxagents._core.arrays import namespace
from jaxagents._core.types import PyTree
from jaxagents.specs.tensor_spec import add_outer_dim


class ByAgent:
    """Holds one value for each agent: stacked if their specs are equal, and otherwise in a dict."""

    def __init__(self, agent_specs: Mapping[Any, PyTree]) -> None:
        self.specs = dict(agent_specs)
        first, *rest = self.specs.values()
        self._stacked = all(spec == first for spec in rest)
        self.spec = (
            add_outer_dim(first, len(self.specs)) if self._stacked else self._named(self.specs)
        )

    def join(self, values: Mapping[Any, PyTree]) -> PyTree:
        if not self._stacked:
            return self._named(values)
        return jax.tree.map(lambda *x: _stack(x), *(values[agent] for agent in self.specs))

    def split(self, joined: PyTree) -> dict[Any, PyTree]:
        if not self._stacked:
            return {agent: joined[key] for agent, key in self._keys.items()}
        leaves, structure = jax.tree.flatten(joined)
        rows = (
            jax.tree.unflatten(structure, [x[i] for x in leaves]) for i in range(len(self.specs))
        )
        return dict(zip(self.specs, rows, strict=True))

    def _named(self, values: Mapping[Any, PyTree]) -> dict[Any, PyTree]:
        return {key: values[agent] for agent, key in self._keys.items()}

    @cached_property
    def _keys(self) -> dict[Any, Any]:
        """Each agent's key in a dict: its id, or that as a string where JAX could not sort them."""
        try:
            sorted(self.specs)
        except TypeError:
            return {agent: str(agent) for agent in self.specs}
        return {agent: agent for agent in self.specs}


def one_each(numbers: Iterable[Any]) -> Any:
    """Each agent's reward or flag, in an array. A lone agent's has no axis, as `Steps` asks."""
    return without_lone_axis(_stack(list(numbers)))


def without_lone_axis(numbers: Any) -> Any:
    return numbers[0] if numbers.shape == (1,) else numbers


def _stack(arrays: Sequence[Any]) -> Any:
    return namespace(*arrays).stack(arrays)
