"""Gathers the parts of a launch that its loop and its hooks work with."""

from typing import NamedTuple

from raykeep.context import Launch
from raykeep.driver.actors.actor_manager import ActorManager
from raykeep.driver.cluster.connection import Cluster
from raykeep.driver.launch.claim import Claim
from raykeep.driver.launch.plan import LaunchPlan
from raykeep.driver.launch.stop_handler import StopHandler


class LaunchParts(NamedTuple):
    """These stay in the driver, but for `launch`, which every process of the run gets."""

    plan: LaunchPlan
    claim: Claim
    stop_handler: StopHandler
    cluster: Cluster
    launch: Launch
    actors: ActorManager
