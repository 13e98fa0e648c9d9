"""Which releases have the sharded strategies."""

import pytest

from fabric_compat import Lite
from fabric_compat.legacy import DDPShardedStrategy


@pytest.mark.parametrize("strategy", ["ddp_sharded", "ddp_sharded_spawn", DDPShardedStrategy()])
def test_release_19_refuses_them_and_names_fsdp(strategy):
    with pytest.raises(
        RuntimeError, match=r'removed in Lightning 1\.9\. Use `strategy=FSDPStrategy\(sharding_strategy="'
    ):
        Lite("cpu", strategy, 2, release="1.9")
