"""Counts the questions that torch-xla would put to a metadata server. None leaves the process."""

import json
import os
import sys

import requests

questions = []


def refuse(url, **_):
    questions.append(url)
    raise requests.ConnectionError("stubbed")


requests.get = refuse
for name in [name for name in os.environ if name.startswith("TPU_")]:
    del os.environ[name]


def asked_by(construct, **keywords):
    from lightning.fabric.accelerators import XLAAccelerator

    XLAAccelerator.is_available.cache_clear()
    XLAAccelerator.auto_device_count.cache_clear()
    questions.clear()
    try:
        outcome = construct(**keywords).device.type
    except Exception as error:
        outcome = str(error)
    return {"questions": len(questions), "outcome": outcome}


if __name__ == "__main__":
    from lightning.fabric import Fabric

    from fabric_compat import Lite

    results = [asked_by(Lite, **keywords) for keywords in json.loads(sys.argv[1])]
    print("RESULT", json.dumps({"ours": results, "stock": asked_by(Fabric, accelerator="auto")}))
