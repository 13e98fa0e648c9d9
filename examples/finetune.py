"""Fine-tune SmolLM2 on a text, sharded over a mesh. Kill it at any time: the same command goes on where it was.

    python examples/finetune.py LICENSE runs/smol --mesh 2 2 --layers 2

It leaves a model in runs/smol/tuned that transformers loads. The result does not depend on the mesh.
"""

import argparse
from pathlib import Path

import torch
from fused_llama import FusedLlama
from tokenizers import Tokenizer
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchmetrics.text import Perplexity

from fabric_compat import Lite
from fabric_compat.checkpoint import Checkpoint
from fabric_compat.distribution import DeviceMesh, LayoutMap, ModelParallel
from fabric_compat.weights import convert_hf_safetensors_multiprocess, export_hf_safetensors, load_hf_weights

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
KV_HEADS = 3
# Windows of text in one step, over all data shards.
BATCH = 8
HELD_OUT = 7
WINDOW = 33


def parallel(data_ranks, model_ranks):
    layouts = LayoutMap(DeviceMesh((data_ranks, model_ranks), ["data", "model"]))
    # Attention can be split between its KV heads only.
    heads = "model" if KV_HEADS % model_ranks == 0 else None
    for first, second, axis in ("w_qkv", "wo", heads), ("w_gate_hidden", "w2", "model"):
        layouts[rf"\.{first}\.weight"] = (axis, "data")
        layouts[rf"\.{first}/output"] = (None, axis)
        layouts[rf"\.{second}\.weight"] = ("data", axis)
    layouts["lm_head"] = ("model", None)
    return ModelParallel(layout_map=layouts, batch_dim_name="data")


def windows_of(text, tokenizer):
    """Whole batches to train on, and some windows to evaluate on."""
    tokens = torch.tensor(Tokenizer.from_file(str(tokenizer)).encode(text.read_text(encoding="utf-8-sig")).ids)
    if len(tokens) < (least := (HELD_OUT + BATCH) * WINDOW):
        raise ValueError(f"{text} has {len(tokens)} tokens. Give a text of {least} or more.")
    windows = tokens.unfold(0, WINDOW, WINDOW)
    return windows[HELD_OUT:][: (len(windows) - HELD_OUT) // BATCH * BATCH], windows[:HELD_OUT]


class FineTuning(Lite, release="2"):
    def run(self, args):
        self.seed_everything(0, verbose=False)
        converted, cut = args.folder / "converted", {"num_hidden_layers": args.layers}
        if self.is_global_zero:
            convert_hf_safetensors_multiprocess(SOURCE, converted, FusedLlama, {"qkv_concat": True})
        self.barrier()

        with self.init_module(empty_init=True):
            model = FusedLlama.from_folder(converted, **cut)
        model.lm_head.requires_grad_(False)  # It is also the embedding.
        model, optimizer = self.setup(model, torch.optim.AdamW(model.parameters(), lr=args.lr, eps=1e-6))
        load_hf_weights(model, converted, **cut)

        training, held_out = windows_of(args.text, converted / "tokenizer.json")
        size = BATCH // args.mesh[0]
        training, held_out = self.setup_dataloaders(
            DataLoader(training, size, shuffle=True), DataLoader(held_out, size)
        )

        self.fit(model, optimizer, training, args)
        self.print(f"perplexity: {self.evaluate(model, held_out):.4f}")

        weights = model.state_dict()  # On every rank, since it gathers the shards.
        if self.is_global_zero:
            print(
                "exported", export_hf_safetensors(converted, args.folder / "tuned", weights=weights, config_changes=cut)
            )

    def fit(self, model, optimizer, loader, args):
        ckpt = Checkpoint(args.folder / "checkpoints", {"data": loader}, max_to_keep=2)
        state = ckpt.restore_or_initialize({"model": model, "optimizer": optimizer, "step": 0})
        self.print(f"starting at step {state['step']}", flush=True)
        while state["step"] < args.steps:
            for batch in loader:
                optimizer.zero_grad()
                loss = cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
                self.backward(loss)
                self.clip_gradients(model, optimizer, max_norm=1.0)
                optimizer.step()
                state["step"] += 1
                if state["step"] % args.save_every == 0:
                    ckpt.save(state)
                self.print(f"step {state['step']}: loss {self.all_reduce(loss.detach()):.4f}", flush=True)
                if state["step"] == args.steps:
                    break

    @torch.no_grad()
    def evaluate(self, model, loader):
        perplexity = self.setup_metrics(Perplexity())
        model.eval()
        for batch in loader:
            perplexity.update(model(batch[:, :-1]), batch[:, 1:])
        return perplexity.compute()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mesh", type=int, nargs=2, default=(1, 1), metavar=("DATA", "MODEL"))
    parser.add_argument("--layers", type=int, default=30, help="keep only the first of the 30 layers")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--save-every", type=int, default=3)
    parser.add_argument("--lr", type=float, default=1e-4)
    arguments = parser.parse_args()
    if BATCH % arguments.mesh[0]:
        parser.error(f"DATA has to divide the batch of {BATCH}.")
    FineTuning(strategy=parallel(*arguments.mesh)).run(arguments)
