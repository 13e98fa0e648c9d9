"""Print a pin at the lower bound of each requirement that has one, for `make test-oldest`."""

from importlib.metadata import requires

from packaging.requirements import Requirement

for requirement in map(Requirement, requires("fabric-compat")):
    if requirement.marker is None or requirement.marker.evaluate({"extra": "cli"}):
        for clause in requirement.specifier:
            if clause.operator == ">=":
                print(f"{requirement.name}=={clause.version}")
