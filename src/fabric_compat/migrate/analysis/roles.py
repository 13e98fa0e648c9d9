"""Tell which of a program's classes and objects are Lightning's modules, callbacks, data modules and Trainers."""

from __future__ import annotations

from typing import Literal

import libcst as cst

from fabric_compat.migrate._rule import Context
from fabric_compat.migrate.analysis.names import is_trainer
from fabric_compat.migrate.analysis.values import CallResult, Defined, External, Instance, Value
from fabric_compat.migrate.editing.calls import last_name, receiver
from fabric_compat.migrate.helpers.needs import MODULE_NAME

Role = Literal["module", "callback", "data", "trainer"]
_PACKAGES = ("lightning.", "pytorch_lightning.", f"{MODULE_NAME}.")
# These make a Trainer.
_BUILDERS = ("build_trainer", "from_argparse_args")


def find_role_of_path(path: str) -> Role | None:
    if not path.startswith(_PACKAGES):
        return None
    name = path.rpartition(".")[2]
    if name in ("LightningModule", "PortedModule"):
        return "module"
    if name == "LightningDataModule":
        return "data"
    if is_trainer(path) or name == "PortedTrainer":
        return "trainer"
    return "callback" if ".callbacks." in path or name in ("Callback", "PortedCheckpoint") else None


def find_role(cls: cst.ClassDef | None, context: Context) -> Role | None:
    """Return what the class is. A mixin is what the classes that use it are."""

    def search(found: cst.ClassDef) -> Role | None:
        classes = context.program.classes
        bases = (base for user in [found, *classes.list_subclasses(found)] for base in classes.outside_bases(user))
        return next(filter(None, map(find_role_of_path, bases)), None)

    return None if cls is None else context.facts.remember((find_role, cls), lambda: search(cls))


def list_own_lineage(cls: cst.ClassDef, context: Context) -> list[cst.ClassDef]:
    """Return the class and its bases in the project, without the helpers of an earlier migration."""
    program = context.program
    bases = (base for base in program.classes.lineage(cls) if isinstance(base, cst.ClassDef))
    return [base for base in bases if not program.source_of(base).is_in_helper(base)]


def list_family(cls: cst.ClassDef, context: Context) -> list[cst.ClassDef]:
    """Return the classes with which this one shares an object: its subclasses, and the bases of all of those."""
    subclasses = context.program.classes.list_subclasses(cls)
    return list(dict.fromkeys(base for subclass in subclasses for base in list_own_lineage(subclass, context)))


def find_method(cls: cst.ClassDef, name: str, context: Context) -> cst.FunctionDef | None:
    """Return the method that the class itself defines."""
    bindings = context.program.source_of(cls).bindings.get((cls, name), ())
    return next((binding.site for binding in bindings if isinstance(binding.site, cst.FunctionDef)), None)


def list_methods(classes: list[cst.ClassDef], name: str, context: Context) -> list[cst.FunctionDef]:
    return [method for cls in classes if (method := find_method(cls, name, context))]


def find_role_of_value(value: Value, context: Context) -> Role | None:
    """Return the role of a class or of an object."""
    if isinstance(value, (CallResult, External)):
        owner, _, name = value.path.rpartition(".")
        is_built = isinstance(value, CallResult) and name in _BUILDERS
        return (
            "trainer"
            if is_built and (owner == MODULE_NAME or find_role_of_path(owner))
            else find_role_of_path(value.path)
        )
    cls = value.cls if isinstance(value, Instance) else value.node if isinstance(value, Defined) else None
    return find_role(cls, context) if isinstance(cls, cst.ClassDef) else None


def has_role(node: cst.BaseExpression | None, role: Role, context: Context) -> bool:
    return node is not None and any(find_role_of_value(value, context) == role for value in context.values(node))


def is_trainer_object(node: cst.BaseExpression | None, context: Context) -> bool:
    """Return whether the expression is a Trainer, and not a part of a configuration that has the same name."""
    if node is None or has_role(node, "trainer", context):
        return node is not None
    if isinstance(node, cst.Attribute):
        is_held = last_name(node.value) in ("pl_module", "cli", "model") or any(
            find_role_of_value(value, context) or "CLI" in getattr(value, "path", "")
            for value in context.values(node.value)
        )
        return node.attr.value == "trainer" and is_held
    if not isinstance(node, cst.Name) or "trainer" not in node.value.lower():
        return False
    known = (value for value in context.values(node) if isinstance(value, (CallResult, Instance, Defined, External)))
    return all(getattr(value, "path", "").endswith((".instantiate", "Trainer")) for value in known) and not any(
        getattr(value, "path", "").startswith("transformers.") for value in context.values(node)
    )


def is_call_on_trainer(call: cst.Call, context: Context) -> bool:
    return is_trainer_object(receiver(call), context)
