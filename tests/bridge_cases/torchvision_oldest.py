"""What torchvision 0.9 had and torchvision 0.14 had lost already. Record this program with torchvision 0.9."""

import io
from importlib import import_module

import torch
import torchvision.transforms as T
import torchvision.transforms.functional as F
from PIL import Image
from recording import case, main
from seeding import add_seeded_cases
from torchvision import models, ops, utils

IMAGE = torch.arange(3 * 8 * 10.0).reshape(3, 8, 10).sin().abs()
BILINEAR = 2


def save_and_read():
    file = io.BytesIO()
    utils.save_image([IMAGE, IMAGE], file, "png", normalize=True, range=(-1, 1))
    return F.to_tensor(Image.open(file))


def run_layer(layer):
    return [layer(IMAGE[None]), layer]


add_seeded_cases(
    "old",
    {
        "Scale": lambda: [T.Scale(4)(IMAGE), F.to_tensor(T.transforms.Scale(4)(F.to_pil_image(IMAGE)))],
        "RandomSizedCrop": lambda: [T.RandomSizedCrop(4)(IMAGE), T.transforms.RandomSizedCrop(4)(IMAGE)],
        "scale": lambda: F.scale(IMAGE, [4, 5]),
        "image size": lambda: [F._get_image_size(IMAGE), F._get_image_num_channels(IMAGE)],
        "RandomAffine": lambda: T.RandomAffine(30, resample=BILINEAR, fillcolor=1)(IMAGE),
        "RandomAffine with None": lambda: T.RandomAffine(30, fill=1, resample=None, fillcolor=None)(IMAGE),
        "RandomRotation": lambda: T.RandomRotation(30, resample=BILINEAR)(IMAGE),
        "RandomRotation with False": lambda: T.RandomRotation(30, resample=False)(IMAGE),
        "affine": lambda: F.affine(IMAGE, 20, [1, 0], 1.1, [0, 0], resample=BILINEAR, fillcolor=[1.0]),
        "rotate": lambda: F.rotate(IMAGE, 20, resample=BILINEAR),
        "make_grid": lambda: utils.make_grid([IMAGE, IMAGE], normalize=True, range=(-1, 1)),
        "save_image": save_and_read,
        "ConvBNReLU": lambda: run_layer(models.mobilenetv2.ConvBNReLU(3, 6, 3, 2, 3)),
        "ConvBNActivation": lambda: run_layer(
            models.mobilenetv2.ConvBNActivation(3, 2, activation_layer=torch.nn.Hardswish, dilation=2)
        ),
        "ops.misc": lambda: run_layer(
            torch.nn.Sequential(ops.misc.Conv2d(3, 2, 3), ops.misc.BatchNorm2d(2), ops.misc.ConvTranspose2d(2, 1, 3))
        ),
    },
)


@case
def load_state_dict_from_url():
    from torchvision.models.utils import load_state_dict_from_url

    modules = [
        import_module(f"torchvision.models.{name}") for name in "densenet inception mobilenetv2 resnet vgg".split()
    ]
    functions = [load_state_dict_from_url, *(module.load_state_dict_from_url for module in modules)]
    return [function is torch.hub.load_state_dict_from_url for function in functions]


if __name__ == "__main__":
    main()
