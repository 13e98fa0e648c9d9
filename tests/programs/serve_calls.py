"""`serve_calls.py FOLDER [RANKS]` is the other end of `support/ranks.py`.

With RANKS, it starts that many processes and makes each call that appears in FOLDER on all of them. Without, it makes
the first call as a plain program.
"""

import itertools
import json
import os
import pickle
import sys
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fabric_compat import Lite
from support.ranks import IMPORT_FOLDERS, post

sys.path += sorted(set(map(str, IMPORT_FOLDERS)))


def serve(folder, count):
    lite = Lite(os.environ.get("ENGINE_ACCELERATOR", "cpu"), "ddp", count, release="2")
    lite.launch()
    bell = os.open(folder / f"bell-{lite.global_rank}", os.O_RDONLY)
    for number in itertools.count():
        if not os.read(bell, 1):
            return
        path = folder / f"call-{number}"
        reply = folder / f"reply-{number}-{lite.global_rank}"
        try:
            if (call := pickle.loads(path.read_bytes())) is None:
                return
            function, args, kwargs = call
            post(reply, (function(*args, **kwargs), None))
        except BaseException:  # `pytest.raises` fails with an error that is not an `Exception`.
            post(reply, (None, f"On rank {lite.global_rank}: {traceback.format_exc()}"))
        lite.barrier()


def call_once(folder):
    function, args, kwargs = pickle.loads((folder / "call-0").read_bytes())
    result = function(*args, **kwargs)
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print("RESULT", json.dumps(result))


if __name__ == "__main__":
    if len(sys.argv) > 2:
        serve(Path(sys.argv[1]), int(sys.argv[2]))
    else:
        call_once(Path(sys.argv[1]))
