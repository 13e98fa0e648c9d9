"""Record what a real release does with the drawn programs and the scenarios.

    record.py RELEASE PYTHON

writes `RELEASE.json` beside this file. A program that fails on the real release is left out.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
DRAWN_PROGRAMS = 60


def read_result(*command):
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    results = json.loads(output.rpartition("RESULT ")[2].splitlines()[0])
    return {name: value for name, value in results.items() if not (isinstance(value, dict) and "error" in value)}


if __name__ == "__main__":
    release, python = sys.argv[1:]
    parts = {
        "drawn": read_result(python, FOLDER / "program.py", release, "0", str(DRAWN_PROGRAMS)),
        "scenarios": read_result(python, FOLDER / "scenarios.py", release),
    }
    lines = [
        f'"{part}": {{\n' + ",\n".join(f'"{name}": {json.dumps(value)}' for name, value in results.items()) + "\n}"
        for part, results in parts.items()
    ]
    (FOLDER / f"{release}.json").write_text("{" + ",\n".join(lines) + "}\n")
