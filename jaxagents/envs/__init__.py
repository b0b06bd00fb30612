"""Collectors: from an environment and a policy to `Steps`."""

from jaxagents.envs.collector import Collector, CollectorState
from jaxagents.envs.gymnasium_collector import GymnasiumCollector
from jaxagents.envs.gymnax_collector import GymnaxCollector
from jaxagents.envs.policy import Policy, TimeStep

__all__ = [
    "Collector",
    "CollectorState",
    "GymnasiumCollector",
    "GymnaxCollector",
    "Policy",
    "TimeStep",
]
