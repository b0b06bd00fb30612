"""What the adapters of suites with several agents share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from jaxagents._core.arrays import namespace
from jaxagents._core.types import PyTree
from jaxagents.specs.transforms import add_outer_dim


class ByAgent:
    """Holds one value for each agent: stacked if their specs are equal, and otherwise in a dict."""

    def __init__(self, agent_specs: Mapping[Any, PyTree]) -> None:
        self.specs = dict(agent_specs)
        first, *rest = self.specs.values()
        self._stacked = all(spec == first for spec in rest)
        self.spec = add_outer_dim(first, len(self.specs)) if self._stacked else self.specs

    def join(self, values: Mapping[Any, PyTree]) -> PyTree:
        own = {agent: values[agent] for agent in self.specs}
        return jax.tree.map(lambda *x: _stack(x), *own.values()) if self._stacked else own

    def split(self, joined: PyTree) -> dict[Any, PyTree]:
        if not self._stacked:
            return dict(joined)
        leaves, structure = jax.tree.flatten(joined)
        rows = (
            jax.tree.unflatten(structure, [x[i] for x in leaves]) for i in range(len(self.specs))
        )
        return dict(zip(self.specs, rows, strict=True))


def one_each(numbers: Iterable[Any]) -> Any:
    """Each agent's reward or flag, in an array. A lone agent's has no axis, as `Steps` asks."""
    return without_lone_axis(_stack(list(numbers)))


def without_lone_axis(numbers: Any) -> Any:
    return numbers[0] if numbers.shape == (1,) else numbers


def _stack(arrays: Sequence[Any]) -> Any:
    return namespace(*arrays).stack(arrays)
