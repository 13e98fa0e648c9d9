"""Seeded results of torchvision 0.14. Most need no bridge, and are here so that a change fails a test."""

from functools import partial

import torch
import torchvision.transforms as T
import torchvision.transforms.functional as F
from recording import main
from seeding import add_seeded_cases
from torchvision import models, ops

TRANSFORMS = {
    "Resize": lambda: T.Resize(7),
    "Resize up": lambda: T.Resize(30),
    "Resize bicubic": lambda: T.Resize((30, 9), T.InterpolationMode.BICUBIC),
    "Resize nearest": lambda: T.Resize(7, T.InterpolationMode.NEAREST),
    "Resize antialias": lambda: T.Resize(7, antialias=True),
    "resize": lambda: lambda image: F.resize(image, [7, 9]),
    "resized_crop": lambda: lambda image: F.resized_crop(image, 1, 2, 12, 14, [5, 6]),
    "RandomResizedCrop": lambda: T.RandomResizedCrop(5),
    "CenterCrop": lambda: T.CenterCrop(7),
    "RandomCrop": lambda: T.RandomCrop(9, padding=2),
    "RandomHorizontalFlip": T.RandomHorizontalFlip,
    "RandomVerticalFlip": T.RandomVerticalFlip,
    "RandomRotation": lambda: T.RandomRotation(30),
    "RandomAffine": lambda: T.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 5),
    "RandomPerspective": T.RandomPerspective,
    "ColorJitter": lambda: T.ColorJitter(0.4, 0.4, 0.4),
    "ColorJitter hue": lambda: T.ColorJitter(hue=0.3),
    "RandomGrayscale": lambda: T.RandomGrayscale(0.5),
    "GaussianBlur": lambda: T.GaussianBlur(3),
    "RandomInvert": T.RandomInvert,
    "RandomSolarize": lambda: T.RandomSolarize(0.5),
    "RandomAdjustSharpness": lambda: T.RandomAdjustSharpness(2),
    "RandomAutocontrast": T.RandomAutocontrast,
    "RandomApply": lambda: T.RandomApply([T.RandomVerticalFlip()]),
    "RandomChoice": lambda: T.RandomChoice([T.RandomVerticalFlip(), T.RandomInvert()]),
    "RandomOrder": lambda: T.RandomOrder([T.RandomVerticalFlip(), T.RandomCrop(9)]),
}
OF_BYTES = ("AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix", "RandomEqualize")


def transform_tensors(build, dtype=torch.float32):
    transform = build()
    return [transform(F.convert_image_dtype(torch.rand(3, 16, 20), dtype)) for _ in range(6)]


def transform_images(build):
    transform = build()
    return [F.to_tensor(transform(F.to_pil_image(torch.rand(3, 16, 20)))) for _ in range(6)]


for name, build in TRANSFORMS.items():
    add_seeded_cases("tensor", {name: partial(transform_tensors, build)})
    add_seeded_cases("image", {name: partial(transform_images, build)})
for name in OF_BYTES:
    add_seeded_cases("tensor", {name: partial(transform_tensors, getattr(T, name), torch.uint8)})
    add_seeded_cases("image", {name: partial(transform_images, getattr(T, name))})
add_seeded_cases(
    "tensor",
    {
        "RandomErasing": partial(transform_tensors, partial(T.RandomErasing, value="random")),
        "ElasticTransform": partial(transform_tensors, partial(T.ElasticTransform, 5.0, 1.0)),
        "StochasticDepth": partial(transform_tensors, partial(ops.StochasticDepth, 0.5, "row")),
    },
)

BUILDERS = "resnet18 squeezenet1_1 mobilenet_v2 mobilenet_v3_small shufflenet_v2_x0_5 mnasnet0_5"
BUILDERS += " efficientnet_b0 regnet_y_400mf"
add_seeded_cases("model", {name: partial(getattr(models, name), num_classes=2) for name in BUILDERS.split()})
add_seeded_cases(
    "model",
    {
        "DenseNet": lambda: models.DenseNet(4, (2, 2), 8),
        "VGG": lambda: models.vgg.make_layers([8, "M", 8], batch_norm=True),
        "VisionTransformer": lambda: models.VisionTransformer(8, 4, 1, 2, 8, 16),
        "SwinTransformer": lambda: models.SwinTransformer([2, 2], 8, [1, 1], [2, 2], [2, 2]),
        "ConvNeXt": lambda: models.ConvNeXt([models.convnext.CNBlockConfig(8, None, 2)]),
        "googlenet": lambda: models.googlenet(aux_logits=False, init_weights=True),
    },
)

if __name__ == "__main__":
    main()
