"""`litgpt_logits.py OUT` runs litgpt's model for each converted folder, config and tokens in the JSON on stdin."""

import json
import sys
from pathlib import Path

import torch
from litgpt import GPT, Config
from safetensors.torch import load_file


@torch.no_grad()
def logits(folder, config, tokens):
    model = GPT(Config.from_name(config) if isinstance(config, str) else Config(**config))
    model.load_state_dict({k: v for path in Path(folder).glob("*.safetensors") for k, v in load_file(path).items()})
    return model(torch.tensor(tokens))


torch.save([logits(*job) for job in json.load(sys.stdin)], sys.argv[1])
