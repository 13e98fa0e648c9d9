"""One file for each rule. `docs/reference/rules.md` shows them at work."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
