"""The names under which Lightning is imported."""

import re

INSTALLED_PACKAGES = ("lightning", "lightning_fabric", "pytorch_lightning")
LIGHTNING_PACKAGES = (*INSTALLED_PACKAGES, "lightning_lite", "lightning_app")
FABRIC_CLASS = re.compile(r"(lightning|lightning[._]fabric(\.fabric)?)\.Fabric")
