"""The names of torchvision 0.14 that today's torchvision no longer has."""

import pickle
import zlib
from functools import partial
from importlib import import_module

import torch
import torchvision.transforms as T
from recording import case, main
from seeding import summarize

IMAGE = torch.arange(3 * 8 * 10.0).reshape(3, 8, 10).sin().abs()
FAMILIES = (
    "alexnet densenet efficientnet googlenet inception mobilenetv2 mobilenetv3 resnet shufflenetv2 squeezenet vgg"
)


def list_urls(family):
    urls = import_module(f"torchvision.models.{family}").model_urls
    # torchvision has since renamed the files of EfficientNet, and kept the weights.
    return {key: family == "efficientnet" or zlib.crc32(url.encode()) for key, url in urls.items() if url}


for family in [*FAMILIES.split(), "vision_transformer"]:
    case(partial(list_urls, family), f"model_urls of {family}")


@case
def functional_tensor():
    from torchvision.transforms.functional_tensor import resize, rgb_to_grayscale

    return [summarize(rgb_to_grayscale(IMAGE)), summarize(resize(IMAGE, [3, 4]))]


@case
def functional_pil():
    from torchvision.transforms import functional_pil

    return summarize(T.ToTensor()(functional_pil.hflip(T.ToPILImage()(IMAGE))))


@case
def wrapped_transforms_still_script_and_pickle():
    transform = torch.nn.Sequential(T.Resize([4, 5]), T.RandomRotation((10, 10)))
    return [summarize(copy(IMAGE)) for copy in (torch.jit.script(transform), pickle.loads(pickle.dumps(transform)))]


if __name__ == "__main__":
    main()
