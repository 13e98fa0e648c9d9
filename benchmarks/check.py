"""Lines a second of `fabric-compat check`, beside Python's own parser, and how its time grows. Run `make bench`."""

import ast
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "train.py"


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def check(folder: Path) -> None:
    finished = subprocess.run([sys.executable, "-m", "fabric_compat", "check", folder], capture_output=True, text=True)
    assert finished.returncode < 2, finished.stderr


def parse(folder: Path) -> None:
    warnings.simplefilter("ignore")
    for path in folder.rglob("*.py"):
        with suppress(SyntaxError):
            ast.parse(path.read_bytes())


def report(name: str, folder: Path) -> None:
    lines = sum(path.read_bytes().count(b"\n") for path in folder.rglob("*.py"))
    ours, peer = min(seconds(lambda: check(folder)) for _ in range(3)), seconds(lambda: parse(folder))
    print(f"| {name} | {lines:,} | {ours:.2f} | {lines / ours:,.0f} | {ours / peer:.2f}x |", flush=True)


def main() -> None:
    torch = Path(find_spec("torch").origin).parent
    print("| Tree | Lines | Seconds | Lines a second | Time beside `ast.parse` |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        clean, legacy = Path(name, "clean"), Path(name, "legacy")
        for copies in range(1, 5):
            for path in torch.rglob("*.py"):
                target = clean / str(copies) / path.relative_to(torch)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, target)
            if copies != 3:
                report(f"torch x {copies}", clean)
        legacy.mkdir()
        for copies in (50, 100, 200):
            for index in range(copies):
                shutil.copy(EXAMPLE, legacy / f"train{index}.py")
            report(f"{copies} old programs", legacy)


if __name__ == "__main__":
    main()
