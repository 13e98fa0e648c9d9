"""The `Lite` façade, and the wrappers that it puts around models, optimizers and loaders."""

from fabric_compat.lite._lite import Lite

__all__ = ["Lite"]
