"""The bridges for torchvision give what torchvision 0.9 and 0.14 gave."""

import pytest

from fabric_compat.bridges.torchvision.transforms import divides_by_width
from support import run
from support.bridging import Replay, list_unused_bridges, read_recording

pytest.importorskip("torchvision")

PROGRAMS = ("torchvision_names", "torchvision_oldest", "torchvision_seeded")


@pytest.fixture(scope="module")
def replays(tmp_path_factory):
    return {program: Replay(program, tmp_path_factory.mktemp(program)) for program in PROGRAMS}


@pytest.mark.parametrize(
    ("program", "name"), [(program, name) for program in PROGRAMS for name in read_recording(program)]
)
def test_a_case_gives_the_old_result(replays, program, name):
    # A checksum adds up the rounding of thousands of numbers. Another stream of random numbers changes it by about 1.
    replays[program].check(name, 1e-4)


def test_every_bridge_is_used_unless_the_installed_torchvision_does_not_need_it(replays):
    unneeded = [] if divides_by_width() else ["ElasticTransform of an image that is not square"]
    assert list_unused_bridges("torchvision", *replays.values()) == unneeded


UNCHANGED_PROGRAM = """
import torch
from PIL import Image
from torchvision import transforms

image = Image.new("RGB", (9, 8))
transforms.Compose([transforms.Resize(6), transforms.RandomResizedCrop(4)])(image)
transforms.functional.resize(image, [4, 4])
transforms.Resize(4, antialias=False)(torch.ones(3, 8, 9))
transforms.Resize(4, transforms.InterpolationMode.NEAREST)(torch.ones(3, 8, 9))
"""


@pytest.mark.full
def test_resizing_is_not_warned_of_where_the_result_is_unchanged(tmp_path):
    (tmp_path / "unchanged.py").write_text(UNCHANGED_PROGRAM)
    assert "FC6" not in run("--lightning", "1.7", "unchanged.py", cwd=tmp_path).stderr
