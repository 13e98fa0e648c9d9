"""Resolve a source, which is a folder or else the name of a model on the Hugging Face hub."""

from __future__ import annotations

import os
import re
from pathlib import Path

from fabric_compat.utils.extras import make_missing_error
from fabric_compat.weights.files.folder import COMPANIONS, SUFFIX, TEMPLATES, parse_path


def resolve_source(source: object, argument: str) -> Path:
    path = parse_path(source, argument)
    if path.is_dir():
        return path
    if path.exists():
        raise ValueError(f"{path} is a file. Pass the folder that holds it.")
    # If a folder `models` exists, `models/lama` is a typo, and must not fetch somebody's upload.
    if isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not os.path.exists(path.parent):
        return _download(source)
    raise ValueError(f"There is no folder {path}. Pass a folder, or a hub model's name in the form 'owner/model'.")


def _download(name: str) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ModuleNotFoundError:
        problem = f"There is no folder {name}, and fetching it from the hub needs huggingface_hub"
        raise make_missing_error(problem, "huggingface_hub", "hub") from None
    try:
        # Mistral's repositories hold the weights twice, the second time as `consolidated`.
        wanted, unwanted = [f"*{SUFFIX}", *COMPANIONS], [*_match_subfolders_except(TEMPLATES), "consolidated*"]
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=unwanted))
    except Exception as error:  # Their types change with the client's HTTP library.
        reason = " ".join(str(error).split())
        raise ValueError(f"There is no folder {name}, and the hub did not give that model: {reason}") from error


def _match_subfolders_except(name: str) -> list[str]:
    """Return patterns for the files in folders that differ from `name` at some letter. Patterns have no negation."""
    return [f"{name[:index]}[!{letter}]*/*" for index, letter in enumerate(f"{name}/")]
