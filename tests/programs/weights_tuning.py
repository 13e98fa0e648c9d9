"""`weights_tuning.py CONVERTED TOKENS` tunes two layers of SmolLM2 with a KV head on each rank, and exports them."""

import json
import sys
from pathlib import Path

import torch

from fabric_compat import Lite
from fabric_compat.distribution import DeviceMesh, LayoutMap, ModelParallel
from fabric_compat.weights import export_hf_safetensors, load_hf_weights

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from support.hf_folders import FusedLlama

CUT = {"num_hidden_layers": 2}


class Tuner(Lite, release="2"):
    def run(self, folder, tokens):
        with torch.device("meta"):
            model = FusedLlama.from_folder(folder, **CUT)
        model, optimizer = self.setup(model, torch.optim.AdamW(model.parameters(), 1e-3))
        load_hf_weights(model, folder, **CUT)
        before = model(tokens)
        self.backward(torch.nn.functional.cross_entropy(before[0, :-1], tokens[0, 1:]))
        optimizer.step()
        after, state = model(tokens), model.state_dict()
        if self.is_global_zero:
            export_hf_safetensors(folder, "tuned", weights=state, config_changes=CUT)
            torch.save([before.detach(), after.detach()], "logits.pt")


if __name__ == "__main__":
    layouts = LayoutMap(DeviceMesh((1, 3), ["data", "model"]))
    layouts[r"(w_qkv|w_gate_hidden)\.weight"] = ("model", None)
    layouts["(w_qkv|w_gate_hidden)/output"] = ("data", None, "model")
    layouts[r"(wo|w2)\.weight"] = (None, "model")
    strategy = ModelParallel(layout_map=layouts, batch_dim_name="data")
    Tuner(accelerator="cpu", strategy=strategy, devices=3).run(sys.argv[1], torch.tensor(json.loads(sys.argv[2])))
