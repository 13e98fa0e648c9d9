"""A program with its own signal handlers: `handlers.py STRATEGY [inside]`. USR1 is noted; TERM ends it later."""

import os
import signal
import sys
import time
from pathlib import Path

from pytorch_lightning.lite import LightningLite

heard = []


def note(number, frame):
    heard.append(signal.Signals(number).name)


def listen():
    signal.signal(signal.SIGUSR1, note)
    signal.signal(signal.SIGTERM, note)


class Program(LightningLite):
    def run(self):
        if "inside" in sys.argv:
            listen()
            time.sleep(0.3)  # For the watch to see it.
        self.barrier()
        Path(f"draft{self.global_rank}").write_text(str(os.getpid()))
        Path(f"draft{self.global_rank}").rename(f"rank{self.global_rank}.pid")
        while "SIGTERM" not in heard:
            if "SIGUSR1" in heard:
                Path(f"rank{self.global_rank}.usr1").touch()
            time.sleep(0.02)
        time.sleep(2)  # Longer than a rank gets when the job is being ended.
        self.barrier()
        Path(f"rank{self.global_rank}.saved").write_text(str(heard.count("SIGTERM")))


if "inside" not in sys.argv:
    listen()
if __name__ == "__main__":
    Program("cpu", sys.argv[1], 2).run()
