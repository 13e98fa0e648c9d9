"""A real Slurm of two nodes on loopback, which lives in one folder and only as long as its `with` block."""

import contextlib
import os
import secrets
import socket

from support import Job, execute, free_port

NODES = ("n1", "n2")


def _configuration(folder):
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge.sock",
        "MpiDefault": "none",
        "StateSaveLocation": f"{folder}/state",
        "SlurmdSpoolDir": f"{folder}/%n",
        "SlurmctldPidFile": f"{folder}/slurmctld.pid",
        "SlurmdPidFile": f"{folder}/%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SlurmdParameters": "config_overrides",
    }
    nodes = [f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} CPUs=2" for name in NODES]
    lines = [*(f"{name}={value}" for name, value in settings.items()), *nodes]
    return "\n".join([*lines, "PartitionName=all Nodes=ALL Default=YES State=UP", ""])


@contextlib.contextmanager
def cluster(folder):
    """Yields the variables by which Slurm's commands find it."""
    key, environment = folder / "munge.key", {"SLURM_CONF": str(folder / "slurm.conf")}
    key.write_bytes(secrets.token_bytes(128))
    os.chmod(key, 0o600)
    (folder / "slurm.conf").write_text(_configuration(folder))
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]

    def ask(*command):
        return execute(command, folder, env=environment).stdout

    with contextlib.ExitStack() as stack:
        munge = stack.enter_context(Job(["munged", "-F", "-f", f"--socket={folder}/munge.sock", *files], folder))
        munge.wait_for((folder / "munge.sock").exists)
        controller = stack.enter_context(Job(["slurmctld", "-D"], folder, environment))
        for name in NODES:
            stack.enter_context(Job(["slurmd", "-D", "-N", name], folder, environment))
        controller.wait_for(
            lambda: ask("sinfo", "--noheader", "--Node", "--format=%t").split() == ["idle"] * len(NODES)
        )
        try:
            yield environment
        finally:
            # The steps of a job leave their daemon's session, so they have to go first.
            ask("scancel", "--partition=all")
            controller.wait_for(lambda: not ask("squeue", "--noheader"))
