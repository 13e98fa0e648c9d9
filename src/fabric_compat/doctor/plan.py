"""Decides what to do about each package that a project asks for, and builds the pip command. Nothing is installed."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from fabric_compat.bridges.table import LIBRARIES
from fabric_compat.config.project import LIGHTNING_NAME, expand_poetry_clause
from fabric_compat.config.requirements import Requirement, normalize_name
from fabric_compat.doctor.environment import InstalledPackage, find_needed
from fabric_compat.utils.package_names import HELD_DISTRIBUTIONS, REQUIRED_DISTRIBUTIONS

BRIDGED = tuple(dict.fromkeys(library.title for library in LIBRARIES.values()))

# Packages that never go into the command, by a pattern of their names.
_LEFT_OUT = {
    r"nvidia-.*-cu\d+|cuda(toolkit.*|-.*)?|cudnn|pytorch-(cuda|mutex|triton)|cpuonly|triton|functorch": (
        "torch brings what it needs"
    ),
    r"python|pip|setuptools|wheel|pkg-resources|install|enum34|futures": "the program does not need this pin",
    "torchtext": "its last release needs torch 2.3, so the code that uses it has to be replaced",
    r"pytorch3d|torch-(scatter|sparse|cluster|spline-conv|xla)|flash-attn|apex|detectron2|mmcv-full|kaolin": (
        "it is compiled for one version of torch, so follow its own instructions to build it for this one"
    ),
    r"(pytorch-)?lightning-bolts|lightning-flash": "it asks for Lightning 1.x, so install it with --no-deps",
}
_TIED_TO_TORCH = ("torchvision", "torchaudio", "torchdata", "xformers", "deepspeed")
# The first release of each that works beside NumPy 2. pip installs many earlier ones, which then fail to import.
_FIRST_FOR_NUMPY_2 = {
    "contourpy": "1.2.1",
    "h5py": "3.11",
    "llvmlite": "0.43",
    "matplotlib": "3.8.4",
    "numba": "0.60",
    "numexpr": "2.10",
    "pandas": "2.2.2",
    "pyarrow": "16",
    "pycocotools": "2.0.8",
    "pywavelets": "1.6",
    "scikit-image": "0.23.1",
    "scikit-learn": "1.4.2",
    "scipy": "1.13",
    "shapely": "2.0.4",
    "tensorflow": "2.18",
    **dict.fromkeys(("opencv-python", "opencv-python-headless", "opencv-contrib-python"), "4.10.0.84"),
}
# What those releases ask for in turn. With an earlier pin of one of these, pip finds no solution.
_NEEDED_FOR_NUMPY_2 = {
    "pandas": {"python-dateutil": "2.8.2", "pytz": "2020.1"},
    "scikit-image": {"imageio": "2.33", "lazy-loader": "0.4", "tifffile": "2022.8.12"},
    "scikit-learn": {"joblib": "1.2"},
}
# Earlier releases of Hydra have dataclasses with mutable defaults, and Hydra 1.3 needs this OmegaConf.
_FIRST_FOR_PYTHON_3_11 = {"hydra-core": "1.3", "omegaconf": "2.2"}


@dataclass(frozen=True)
class Diagnosis:
    """A package that is missing or has moved on. `install` is its word in the pip command, if it has one."""

    requirement: Requirement
    installed_version: str | None
    action: str
    install: str = ""


def diagnose(
    requirements: Mapping[str, Requirement], installed: Mapping[str, InstalledPackage], imported: Collection[str]
) -> Iterator[Diagnosis]:
    """Yield each package that is missing or has moved on. `imported` names those that the project's source imports."""
    needed = find_needed(
        [name for name in HELD_DISTRIBUTIONS if name in installed or name not in _TIED_TO_TORCH], installed
    )
    needed |= {"pillow"} if "torchvision" in requirements else set()
    for name, requirement in sorted(requirements.items()):
        version = installed[name].version if name in installed else None
        specifier = to_pip_specifier(requirement)
        if name == "python" or (version and _is_satisfied(specifier or "", version)):
            continue
        build = requirement.conda_build
        is_for_pip = build is None or version or build.startswith("py") or name in {*imported, *_FIRST_FOR_NUMPY_2}
        left_out = explain_left_out(name)
        if name == "hydra" and "hydra-core" in requirements:
            left_out = "it is unrelated to hydra-core"
        elif name in sys.stdlib_module_names:
            left_out = "it is a part of Python"
        if re.fullmatch(LIGHTNING_NAME, name):
            action, install = "kept: `run` gives the program the old behaviour", ""
        elif left_out:
            action, install = f"left out: {left_out}", ""
        elif name in needed and version:
            action, install = "kept: torch, Lightning or fabric-compat needs it", ""
        elif name in needed:
            action, install = "install a current version, which torch, Lightning or fabric-compat needs", name
        elif name in _TIED_TO_TORCH:
            action, install = _plan_for_torch(name, installed)
        elif not is_for_pip:
            action, install = "left out: this conda package may not exist for pip", ""
        else:
            action, install = _plan_pin(requirement, specifier, installed, requirements)
        yield Diagnosis(requirement, version, action, install)


def explain_left_out(name: str) -> str:
    """Return why a plain `pip install` of the package is wrong, or an empty string if it is not."""
    return next((why for pattern, why in _LEFT_OUT.items() if re.fullmatch(pattern, name)), "")


def _plan_for_torch(name: str, installed: Mapping[str, InstalledPackage]) -> tuple[str, str]:
    if name in installed:
        return "kept: its version has to match torch's", ""
    torch = installed["torch"].version if "torch" in installed else ""
    action = "install the version for this torch" + ", from the index that torch came from" * ("+" in torch)
    # Without a version, pip downloads one torchvision after another until it finds the one for this torch.
    minor = re.match(r"2\.(\d+)", torch) if name == "torchvision" and _is_supported("torch", installed) else None
    return action, f"{name}==0.{int(minor[1]) + 15}.*" if minor else name


def _plan_pin(
    requirement: Requirement, specifier: str | None, installed: Mapping[str, InstalledPackage], listed: Collection[str]
) -> tuple[str, str]:
    name = requirement.name
    has_numpy_2 = "numpy" not in installed or not installed["numpy"].version.startswith("1.")
    if requirement.url:
        return "install", requirement.url
    if specifier is None:
        return "install any version, because pip cannot read this pin", name + requirement.extras
    for neighbour, first_versions, applies in (
        ("NumPy 2", _FIRST_FOR_NUMPY_2, has_numpy_2),
        *(
            (f"{user} for NumPy 2", needs, has_numpy_2 and user in listed)
            for user, needs in _NEEDED_FOR_NUMPY_2.items()
        ),
        ("this Python", _FIRST_FOR_PYTHON_3_11, sys.version_info >= (3, 11)),
    ):
        if applies and name in first_versions and _ends_before(specifier, first := first_versions[name]):
            if name in installed and _is_satisfied(f">={first}", installed[name].version):
                return f"kept: the pinned version does not work with {neighbour}", ""
            return f"install a version that works with {neighbour}", f"{name}>={first}"
    is_optional = name in installed and name in map(normalize_name, BRIDGED)
    action = "install, or try without: its removed names are bridged" if is_optional else "install"
    return action, name + requirement.extras + specifier


def to_pip_specifier(requirement: Requirement) -> str | None:
    """Respell a pin of pip, conda or Poetry for pip, without a build such as `+cu113`. Return None if it is invalid."""
    written = re.sub(r"\+[\w.]+", "", requirement.pin.specifier)
    pattern = r"([=~!<>^]*)\s*v?(\d[\w.*]*)"
    if re.sub(rf"{pattern}|[\s,]", "", written):
        return None
    clauses = []
    for operator, version in re.findall(pattern, written):
        parts = version.split(".")
        if operator in ("^", "~"):
            clauses.append(expand_poetry_clause(operator, version))
        elif operator in ("", "="):  # For conda, `=1.6` means any 1.6.x.
            is_prefix = requirement.conda_build is not None and len(parts) < 3 and "*" not in version
            clauses.append(f"=={version}{'.*' * is_prefix}")
        else:
            clauses.append(operator + (version if operator in ("==", "!=") else version.removesuffix(".*")))
    try:
        SpecifierSet(",".join(clauses))
    except InvalidSpecifier:
        return None
    return ",".join(clauses)


def _is_satisfied(specifier: str, version: str) -> bool:
    try:
        return not specifier or SpecifierSet(specifier).contains(Version(version), prereleases=True)
    except InvalidVersion:
        return False


def _ends_before(specifier: str, version: str) -> bool:
    """Whether the specifier admits nothing from `version` on."""
    named = [clause.version.removesuffix(".*") for clause in SpecifierSet(specifier)]
    later = [other for other in named if _is_satisfied(f">={version}", other)]
    return not later and not any(_is_satisfied(specifier, other) for other in (version, "9999"))


def _is_supported(name: str, installed: Mapping[str, InstalledPackage]) -> bool:
    """Whether the package is installed, in a version that fabric-compat can use."""
    ours = installed.get("fabric-compat", InstalledPackage("")).list_dependencies()
    specifiers = (str(item.specifier) for item in ours if normalize_name(item.name) == name)
    return name in installed and all(_is_satisfied(specifier, installed[name].version) for specifier in specifiers)


def build_pip_arguments(diagnoses: Iterable[Diagnosis], installed: Mapping[str, InstalledPackage]) -> list[str]:
    """Return the words that follow `pip install`, or none if there is nothing to install."""
    wanted = [diagnosis.install for diagnosis in diagnoses if diagnosis.install]
    # A torch that is missing or too old is not held, so that pip installs the one that fabric-compat asks for.
    lacking = [name for name in REQUIRED_DISTRIBUTIONS if not _is_supported(name, installed)]
    held = [
        name
        for name in HELD_DISTRIBUTIONS
        if _is_supported(name, installed) and not (name in _TIED_TO_TORCH and "torch" in lacking)
    ]
    words = list(dict.fromkeys([*wanted, *lacking]))
    return [*words, *(f"{name}=={installed[name].version}" for name in held)] if words else []
