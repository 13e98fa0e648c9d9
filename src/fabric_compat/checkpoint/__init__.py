"""Numbered checkpoints that survive a kill and resume exactly. They work with Lite, Fabric and plain torch."""

from fabric_compat.checkpoint._checkpoint import Checkpoint, load_state_dict
from fabric_compat.checkpoint._multihost import MultihostCheckpoint
from fabric_compat.checkpoint._paths import CheckpointInfo, safe_normpath

__all__ = ["Checkpoint", "CheckpointInfo", "MultihostCheckpoint", "load_state_dict", "safe_normpath"]
