"""Seconds from a fault until every process of the job is gone, beside stock Fabric's. Run `make bench`."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from support import QUIET_ENVIRONMENT
from support.faults import EVENTS, PEERS, STRATEGIES, Aftermath, strike

PATIENCE = 10


def measure(strategy: str, event: str, peer: str, *, stock: bool) -> Aftermath:
    with tempfile.TemporaryDirectory() as folder:
        return strike(Path(folder), strategy, event, peer, stock=stock, patience=PATIENCE)


def cell(ours: float | None, stock: float | None) -> str:
    shown = [f"left at {PATIENCE} s" if seconds is None else f"{seconds:.1f}" for seconds in (ours, stock)]
    return " / ".join(shown) + (f" ({ours / stock:.1f}x)" if ours and stock else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    strategies = parser.parse_args().strategies
    os.environ.update(QUIET_ENVIRONMENT)
    print("| Event | The other rank |", " | ".join(f"`{strategy}`" for strategy in strategies), "|")
    print("|---|---|" + "---|" * len(strategies))
    for event in EVENTS:
        for peer in PEERS:
            pairs = [
                [measure(strategy, event, peer, stock=stock).seconds for stock in (False, True)]
                for strategy in strategies
            ]
            print(f"| {event} | {peer} |", " | ".join(cell(*pair) for pair in pairs), "|", flush=True)


if __name__ == "__main__":
    main()
