"""`gather_for_metrics` and `all_gather` on real ranks."""

import dataclasses

import numpy as np
import torch
import torch.distributed as dist
import torchmetrics as tm
from torch.testing import assert_close
from torch.utils.data import (
    default_collate,
)

from metric_zoo import samples
from support.metric_ranks import (
    EVERYWHERE,
    loader_of,
    on_ranks,
    part_of,
    refused,
)


@dataclasses.dataclass(frozen=True)
class Output:
    scores: torch.Tensor
    names: list


@on_ranks(*EVERYWHERE)
def test_gathered_structures(lite):
    data = samples(7)
    (batch,) = [
        lite.gather_for_metrics({"pair": (rows["id"], rows["p"].numpy()), "out": Output(rows["scores"], rows["said"])})
        for rows in loader_of(lite, data, 4)
    ]
    whole = default_collate(data)
    assert_close(batch["pair"], (whole["id"], whole["p"].numpy()))
    assert isinstance(batch["pair"][1], np.ndarray)
    assert_close(batch["out"].scores, whole["scores"])
    assert batch["out"].names == whole["said"]


@on_ranks(*EVERYWHERE)
def test_gathered_objects(lite):
    for batch in loader_of(lite, range(7), 4):
        ragged = lite.gather_for_metrics([torch.ones(length) for length in batch], use_gather_object=True)
        records = lite.gather_for_metrics([{"id": index} for index in batch.tolist()])
    assert [len(tensor) for tensor in ragged] == list(range(7))
    assert records == [{"id": index} for index in range(7)]


@on_ranks(*EVERYWHERE)
def test_gathered_strings(lite):
    pairs = [(f"q{index}", f"a{index}") for index in range(7)]
    found = []
    for batch in loader_of(lite, pairs, 2):
        with refused("list of samples or of columns"):
            lite.gather_for_metrics(batch)
        found += zip(*lite.gather_for_metrics(tuple(batch)), strict=True)
    assert found == pairs


@on_ranks(*EVERYWHERE)
def test_kept_outputs(lite):
    for size in (1, 2, 3):
        loader, metric = loader_of(lite, range(13), size), lite.setup_metrics(tm.SumMetric())
        for use in (metric.update, lite.gather_for_metrics):
            outputs = [2 * batch for batch in loader]
            with refused("finished loop over a padded loader"):
                for output in outputs:
                    use(output)
    # What has nothing to do with that pass is counted.
    metric.reset()
    for _ in range(9):
        metric.update(torch.ones(4))
    assert metric.compute() == 36 * part_of(lite)[1]


@on_ranks(*EVERYWHERE)
def test_gathered_uneven(lite):
    index, count = part_of(lite)
    rows = [torch.full((index, 2), index) for index in range(count)]
    assert_close(lite.gather_for_metrics(rows[index]), torch.cat(rows))
    assert_close(lite.gather_for_metrics({"a": rows[index]} if index else None), {"a": torch.cat(rows)})
    assert_close(lite.gather_for_metrics(torch.tensor(index)), torch.arange(count))
    assert lite.gather_for_metrics(["x"] * index) == ["x"] * sum(range(count))


@on_ranks(*EVERYWHERE)
def test_gathered_mismatches(lite):
    index = part_of(lite)[0]
    with refused(r"cannot join data\['a'\]", r"\(1, 1\) and \(1, 2\)"):
        lite.gather_for_metrics({"a": torch.ones(1, 1 + index)})
    with refused("one structure on all ranks"):
        lite.gather_for_metrics({index: torch.ones(1)})
    with refused("failed on rank 1", "pickle"):
        lite.gather_for_metrics([(lambda: 0) if lite.global_rank == 1 else 0])
    with refused("failed on rank 1", "not dict"):
        lite.gather_for_metrics({} if lite.global_rank == 1 else [0], use_gather_object=True)


@on_ranks(*EVERYWHERE)
def test_all_gather_as_before(lite):
    rank, world = lite.global_rank, lite.world_size
    found = lite.all_gather({"number": rank, "rows": [torch.full((2, 3), rank)], "name": "kept"})
    assert_close(found["number"], torch.arange(world, dtype=torch.int32))
    assert_close(found["rows"], [torch.arange(world).view(-1, 1, 1).expand(-1, 2, 3)])
    assert found["name"] == "kept"
    weight = torch.ones(2, requires_grad=True)
    assert not lite.all_gather(weight).requires_grad
    lite.all_gather(weight, sync_grads=True).sum().backward()
    assert_close(weight.grad, torch.full((2,), float(world)))
    group = dist.new_group([0, 1])
    if rank < 2:
        assert lite.all_gather(rank, group).tolist() == [0, 1]


@on_ranks(*EVERYWHERE)
def test_all_gather_of_unequal_shapes(lite):
    is_odd = lite.global_rank == 1
    for data, words in (
        (torch.ones(2 + is_odd), r"float32 of shape \(2,\) on rank 0 and float32 of shape \(3,\) on rank 1"),
        (0.5 if is_odd else 0, "int32 of shape .. on rank 0 and float32"),
        ([torch.ones(1)] * (1 + is_odd), "tensor 2 is missing on rank 0"),
    ):
        with refused(words, "`gather_for_metrics`"):
            lite.all_gather(data)
