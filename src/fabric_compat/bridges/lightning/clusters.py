"""Give Lite and the old Trainer the cluster environment that their release would have used."""

from __future__ import annotations

from lightning.fabric.plugins.environments import LightningEnvironment

from fabric_compat.accelerators.host import ThisHost
from fabric_compat.bridges.lightning.old_environments import honour_old_methods
from fabric_compat.launch.clusters import detect_cluster
from fabric_compat.translate.hardware import count_devices
from fabric_compat.translate.result import FabricArguments, LegacyArguments
from fabric_compat.utils.classes import list_fabric_bases


def adopt_environments(plugins: list[object], strategy: object) -> bool:
    """Make the program's own cluster environments work today, and return whether it has any."""
    given = [*plugins, getattr(strategy, "cluster_environment", None)]
    environments = [plugin for plugin in given if "ClusterEnvironment" in list_fabric_bases(plugin)]
    for environment in environments:
        honour_old_methods(type(environment))
    return bool(environments)


def choose_environment(arguments: FabricArguments, host: ThisHost) -> object:
    count = count_devices(LegacyArguments(arguments.accelerator, arguments.strategy, arguments.devices), host)
    return (detect_cluster(host.release, (count or 1) * arguments.num_nodes) or LightningEnvironment)()
