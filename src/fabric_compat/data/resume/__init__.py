"""Save the position of a data loader, and continue from it.

A loader in the state of a `Checkpoint` gets a `LoaderTracker` (`loaders.py`, `tracker.py`), and its iterator
(`iterator.py`) counts batches. Each call to its sampler goes through a `SamplerReplay` (`sampler_replay.py`), which
records the random states that the call used.

After a restore, the next iteration replays those calls, skips the indices that were already trained on, and loads no
skipped sample. On other ranks or with another batch size, the rest of the saved order is dealt out anew (`order.py`).
An iterable dataset seeks if it has a state (`streams.py`). Otherwise its first batches are read again and dropped.

Workers get their saved states back (`workers.py`). `stateful.py` is for torchdata's loader. On a TPU, `xla.py` keeps
the loader from reading ahead.
"""
