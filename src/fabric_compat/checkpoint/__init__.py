"""Numbered checkpoints that survive a kill and resume exactly. They work with Lite, Fabric and plain torch."""

from fabric_compat.checkpoint._checkpoint import Checkpoint
from fabric_compat.checkpoint._multihost import MultihostCheckpoint
from fabric_compat.checkpoint._paths import CheckpointInfo, safe_normpath
from fabric_compat.checkpoint.reading import load_state_dict

__all__ = ["Checkpoint", "CheckpointInfo", "MultihostCheckpoint", "load_state_dict", "safe_normpath"]
