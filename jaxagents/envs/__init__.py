"""Collectors: from an environment and a policy to `Steps`."""

from jaxagents.envs.base import BaseCollector, CollectorState
from jaxagents.envs.checking import check
from jaxagents.envs.collector import Collector
from jaxagents.envs.env import Env
from jaxagents.envs.evaluation import Evaluation
from jaxagents.envs.making import GymnaxCollector, adapt, make_collector
from jaxagents.envs.policy import Policy, TimeStep
from jaxagents.envs.suites.gymnasium import GymnasiumCollector

__all__ = [
    "BaseCollector",
    "Collector",
    "CollectorState",
    "Env",
    "Evaluation",
    "GymnasiumCollector",
    "GymnaxCollector",
    "Policy",
    "TimeStep",
    "adapt",
    "check",
    "make_collector",
]
