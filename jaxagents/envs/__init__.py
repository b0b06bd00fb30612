"""Collectors: from an environment and a policy to `Steps`."""

from jaxagents.envs.collector import Collector, CollectorState
from jaxagents.envs.evaluation import Evaluation
from jaxagents.envs.making import make_collector
from jaxagents.envs.policy import Policy, TimeStep
from jaxagents.envs.suites.gymnasium import GymnasiumCollector
from jaxagents.envs.suites.gymnax import GymnaxCollector

__all__ = [
    "Collector",
    "CollectorState",
    "Evaluation",
    "GymnasiumCollector",
    "GymnaxCollector",
    "Policy",
    "TimeStep",
    "make_collector",
]
