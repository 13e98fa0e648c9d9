"""Our subclasses of Fabric's strategies."""
