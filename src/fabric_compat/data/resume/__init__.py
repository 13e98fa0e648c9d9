"""Save the position of a data loader, and continue from it.

A loader in the state of a `Checkpoint` gets a `LoaderTracker` (`loaders.py`), which counts its batches. Each call to
its sampler goes through a `SamplerReplay` (`sampler_replay.py`), which records the random states that the call used.

After a restore, the next iteration replays those calls, skips the indices that were already trained on, and loads no
skipped sample. An iterable dataset has no indices, so its first batches are read again and dropped. Workers get their
saved random states back (`workers.py`). On a TPU, `xla.py` keeps the loader from reading ahead.
"""
