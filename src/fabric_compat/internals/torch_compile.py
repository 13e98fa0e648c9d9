"""Private names of `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_always_called",
)


def is_compiled(model: torch.nn.Module) -> bool:
    return isinstance(model, torch._dynamo.OptimizedModule) or model._compiled_call_impl is not None


def add_call_hooks(
    modules: Iterable[torch.nn.Module],
    *,
    first: Callable[..., None],
    before: Callable[..., None],
    after: Callable[..., None],
    always: Callable[..., None],
) -> None:
    """Add hooks around the calls of the modules, in a way that lets equal blocks share one compiled graph.

    The compiler guards on the ids of hooks, so all modules get the same ids. A hook is traced as part of a module that
    calls its owner, but is never compiled by itself. `first` precedes all other hooks, and also gets the keywords.
    """
    from torch._dynamo.eval_frame import skip_code

    template = torch.nn.Module()
    first_id = template.register_forward_pre_hook(first, with_kwargs=True).id
    template.register_forward_pre_hook(before)
    template.register_forward_hook(after)
    template.register_forward_hook(always, always_call=True)
    for hook in (first, before, after, always):
        skip_code(hook.__code__)
    for module in modules:
        for name in _HOOK_TABLES:
            getattr(module, name).update(getattr(template, name))
        module._forward_pre_hooks.move_to_end(first_id, last=False)  # type: ignore[attr-defined]
