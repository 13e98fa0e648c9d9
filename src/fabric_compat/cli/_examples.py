"""The examples that end each command's `--help`."""

from __future__ import annotations

import click

# By the words that name a command. Each example is what it does and the arguments of `fabric-compat`.
EXAMPLES = {
    "": {
        "Run an old program as it is.": "run train.py",
        "List what is old in this project.": "check .",
        "Look up the code of a warning.": "explain FC101",
    },
    "run": {
        "Run a script with its own options.": "run train.py --epochs 2",
        "Try a GPU program on two CPU processes.": "run --accelerator cpu --devices 2 train.py",
        "Run a module as Lightning 1.6 did.": "run --lightning 1.6 -m project.train",
    },
    "doctor": {
        "Find out what the project in this folder needs.": "doctor .",
    },
    "explain": {
        "Look up the code of a warning.": "explain FC101",
        "Translate the arguments of LightningLite.": "explain --gpus 2 --precision 16",
        "Translate the arguments of a Trainer.": "explain --trainer --gpus 2 progress_bar_refresh_rate=0",
    },
    "check": {
        "List what is old in this project.": "check .",
        "List only what concerns samples and seeds.": "check --select FC54 train.py",
    },
    "migrate": {
        "Show the changes as a diff.": "migrate .",
        "Change the files.": "migrate --write .",
    },
    "verify": {
        "Compare two scripts.": "verify old/train.py new/train.py -- --epochs 2",
        "Compare two checkouts over 50 steps.": "verify --steps 50 old new -- train.py",
    },
    "convert": {
        "Convert a Hugging Face folder for LitGPT.": "convert llama llama-litgpt --rules litgpt",
        "Convert it back.": "convert llama-litgpt llama-again --reverse",
    },
    "checkpoint": {
        "List the checkpoints of a run.": "checkpoint list runs/first",
    },
    "checkpoint list": {
        "List the checkpoints of a run.": "checkpoint list runs/first",
    },
    "checkpoint show": {
        "Show what the third checkpoint holds.": "checkpoint show runs/first --number 3",
    },
    "checkpoint verify": {
        "Look for damage in all checkpoints of a run.": "checkpoint verify runs/first",
    },
    "checkpoint export": {
        "Write the best model to one file.": "checkpoint export runs/first model.safetensors --best",
    },
}


def add_examples(command: click.Command, words: str = "") -> None:
    """Append the examples to the help of a command and of all commands below it."""
    # Click does not rewrap a paragraph that starts with \b.
    examples = [f"\b\n  # {what}\n  fabric-compat {arguments}" for what, arguments in EXAMPLES.get(words, {}).items()]
    command.epilog = "\n\n".join(filter(None, [command.epilog, "Examples:", *examples]))
    if isinstance(command, click.Group):
        for name, subcommand in command.commands.items():
            add_examples(subcommand, f"{words} {name}".strip())
