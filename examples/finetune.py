"""Fine-tune SmolLM2 on a text with LoRA, sharded over the processes. Kill it at any time: the same command resumes.

    python examples/finetune.py LICENSE runs/smol --devices 2 --steps 20

It leaves the adapter in runs/smol/adapter, and in runs/smol/tuned a merged model that transformers loads.
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from torchmetrics.text import Perplexity
from transformers import AutoModelForCausalLM, AutoTokenizer

from fabric_compat import Lite
from fabric_compat.checkpoint import Checkpoint
from fabric_compat.distribution import FullyShard
from fabric_compat.weights import export_hf_safetensors

# The text is cut into windows of this many tokens. A step has BATCH of them, over all processes.
WINDOW, BATCH, HELD_OUT = 48, 8, 7


class FineTuning(Lite, release="2"):
    def run(self, args):
        self.seed_everything(0, verbose=False)
        tokens = AutoTokenizer.from_pretrained(args.model).encode(args.text.read_text(encoding="utf-8-sig"))
        if len(tokens) < (least := (HELD_OUT + BATCH) * WINDOW):
            raise ValueError(f"{args.text} has {len(tokens)} tokens. Give a text of {least} or more.")
        windows, size = torch.tensor(tokens).unfold(0, WINDOW, WINDOW), BATCH // self.data_world_size
        training = windows[HELD_OUT:][: (len(windows) - HELD_OUT) // BATCH * BATCH]
        training = self.setup_dataloaders(DataLoader(training, size, shuffle=True))
        held_out = self.setup_dataloaders(DataLoader(windows[:HELD_OUT], size))

        model, optimizer = self.setup_pretrained(
            AutoModelForCausalLM,
            args.model,
            adapt=lambda model: get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")),
            optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=args.lr, eps=1e-6),
        )
        checkpoint = Checkpoint(args.folder / "checkpoints", {"data": training}, max_to_keep=2, skip_frozen=True)
        state = checkpoint.restore_or_initialize({"model": model, "optimizer": optimizer, "step": 0})
        self.report(model, held_out, state["step"])
        while state["step"] < args.steps:
            for batch in training:
                optimizer.zero_grad()
                self.backward(model(batch, labels=batch).loss)
                optimizer.step()
                state["step"] += 1
                if state["step"] % args.save_every == 0 or state["step"] == args.steps:
                    checkpoint.save(state)
                    self.report(model, held_out, state["step"])
                if state["step"] == args.steps:
                    break

        weights = model.state_dict()  # On every rank, since it gathers the shards.
        if self.is_global_zero:
            model.save_pretrained(args.folder / "adapter", state_dict=weights, save_embedding_layers=False)
            print("exported", export_hf_safetensors(args.model, args.folder / "tuned", adapter=args.folder / "adapter"))

    @torch.no_grad()
    def report(self, model, loader, step):
        perplexity = self.setup_metrics(Perplexity())
        model.eval()
        for batch in loader:
            perplexity.update(model(batch[:, :-1]).logits, batch[:, 1:])
        model.train()
        self.print(f"step {step}: held-out perplexity {perplexity.compute():.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--devices", type=int, default=1, choices=(1, 2, 4, 8))
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--lr", type=float, default=1e-3)
    arguments = parser.parse_args()
    FineTuning("auto", FullyShard(), arguments.devices).run(arguments)
