"""Communication between running ranks: through the process group's store, and through collectives."""
