"""The watch over ranks where a collective returns at once, and a rank blocks at its next host sync."""

import time

import pytest
import torch
import torch.distributed as dist

from fabric_compat.checkpoint import Checkpoint
from support.cards import ALL_CARDS, two_cards
from support.errors import describe_error
from support.out_of_step import read_last_line

pytestmark = [pytest.mark.gpu, two_cards]


@pytest.mark.parametrize(
    ("case", "strategy", "rank", "words"),
    [
        ("return_early", "ddp_fork", 1, "rank 1 finished"),
        ("evaluate_alone", "ddp_fork", 0, "rank 0 is out of step. It waits in `broadcast`"),
        pytest.param("return_early", "ddp", 0, "rank 0 finished", marks=pytest.mark.full),
        pytest.param("return_early", "ddp", 1, "rank 1 finished", marks=pytest.mark.full),
        pytest.param("return_after_a_collective_of_its_own", "ddp", 1, "rank 0 finished", marks=pytest.mark.full),
        pytest.param("return_after_a_collective_of_its_own", "ddp", 0, "rank 1 finished", marks=pytest.mark.full),
    ],
)
def test_a_job_that_would_wait_for_nccls_timeout_ends_with_its_cause(tmp_path, case, strategy, rank, words):
    assert words in read_last_line(tmp_path, case, "gpu", strategy, rank, ALL_CARDS)


def save_alone():
    dist.all_reduce(total := torch.ones(1, device="cuda"))
    message = describe_error(lambda: Checkpoint("alone").save({})) if dist.get_rank() == 0 else None
    dist.all_reduce(total)
    return message, total.item()


def test_a_lone_save_raises_while_the_other_rank_waits_for_its_card(cards):
    (message, total), _ = cards.run(save_alone)
    assert "Rank 0 called it, but rank 1 went past it" in message
    assert total == 4


def save_behind_unfinished_collectives():
    """Rank 0 is in the save with three collectives unfinished, which rank 1 is slow to begin."""
    total = torch.ones(1, device="cuda")
    for _ in range(3):
        time.sleep(1.5 * dist.get_rank())
        dist.all_reduce(total)
    Checkpoint("behind").save({"total": total})
    return total.item()


def test_a_rank_that_runs_ahead_of_its_card_is_left_alone(cards):
    assert cards.run(save_behind_unfinished_collectives) == [8, 8]
