"""The names and modules that torchvision has removed."""

from __future__ import annotations

from functools import partial
from importlib import import_module

from fabric_compat.bridges.table import bridge_alias, bridge_module, bridge_name, import_target

for _module in ("torchvision.transforms", "torchvision.transforms.transforms"):
    bridge_alias(f"{_module}:Scale", "torchvision.transforms:Resize")
    bridge_alias(f"{_module}:RandomSizedCrop", "torchvision.transforms:RandomResizedCrop")
for _old, _new in {
    "scale": "resize",
    "_get_image_size": "get_image_size",
    "_get_image_num_channels": "get_image_num_channels",
}.items():
    bridge_alias(f"torchvision.transforms.functional:{_old}", f"torchvision.transforms.functional:{_new}")
for _name in ("Conv2d", "ConvTranspose2d", "BatchNorm2d"):
    bridge_alias(f"torchvision.ops.misc:{_name}", f"torch.nn:{_name}")


@bridge_module(
    "torchvision.transforms.functional_tensor",
    use="`torchvision.transforms.functional`",
    rewrite="torchvision.transforms._functional_tensor:",
)
def build_functional_tensor() -> dict[str, object]:
    module = import_module("torchvision.transforms._functional_tensor")

    def resize(img: object, size: list[int], interpolation: str = "bilinear", antialias: bool | None = None) -> object:
        return module.resize(img, size, interpolation, bool(antialias))

    return {**vars(module), "resize": resize}


@bridge_module(
    "torchvision.transforms.functional_pil",
    use="`torchvision.transforms.functional`",
    rewrite="torchvision.transforms._functional_pil:",
)
def import_functional_pil() -> object:
    return import_module("torchvision.transforms._functional_pil")


@bridge_module("torchvision.models.utils", use="`torch.hub.load_state_dict_from_url`", rewrite="torch.hub:")
def build_model_utilities() -> dict[str, object]:
    return {"load_state_dict_from_url": import_target("torch.hub:load_state_dict_from_url")}


# The keys of `model_urls` in each module. A key is the name of the model's builder, apart from those of `_BUILDERS`.
_MODEL_URLS = {
    "alexnet": "alexnet",
    "densenet": "densenet121 densenet169 densenet201 densenet161",
    "efficientnet": " ".join(f"efficientnet_b{size}" for size in range(8)),
    "googlenet": "googlenet",
    "inception": "inception_v3_google",
    "mobilenetv2": "mobilenet_v2",
    "mobilenetv3": "mobilenet_v3_large mobilenet_v3_small",
    "resnet": "resnet18 resnet34 resnet50 resnet101 resnet152 resnext50_32x4d resnext101_32x8d wide_resnet50_2 "
    "wide_resnet101_2",
    "shufflenetv2": "shufflenetv2_x0.5 shufflenetv2_x1.0",
    "squeezenet": "squeezenet1_0 squeezenet1_1",
    "vgg": "vgg11 vgg13 vgg16 vgg19 vgg11_bn vgg13_bn vgg16_bn vgg19_bn",
    "vision_transformer": "vit_b_16 vit_b_32 vit_l_16 vit_l_32",
}
_BUILDERS = {
    "inception_v3_google": "inception_v3",
    "shufflenetv2_x0.5": "shufflenet_v2_x0_5",
    "shufflenetv2_x1.0": "shufflenet_v2_x1_0",
}


def list_model_urls(keys: str) -> dict[str, str]:
    get_weights = import_module("torchvision.models").get_model_weights
    return {key: get_weights(_BUILDERS.get(key, key)).IMAGENET1K_V1.url for key in keys.split()}


for _module, _keys in _MODEL_URLS.items():
    _use = "`torchvision.models.get_model_weights(name).IMAGENET1K_V1.url`"
    bridge_name(
        f"torchvision.models.{_module}:model_urls", use=_use, rewrite=f'{{{__name__}:list_model_urls}}("{_keys}")'
    )(partial(list_model_urls, _keys))
for _module in ("densenet", "inception", "mobilenetv2", "resnet", "vgg"):
    bridge_alias(f"torchvision.models.{_module}:load_state_dict_from_url", "torch.hub:load_state_dict_from_url")
for _name in ("ConvBNReLU", "ConvBNActivation"):
    bridge_name(
        f"torchvision.models.mobilenetv2:{_name}",
        use="`torchvision.ops.Conv2dNormActivation(..., activation_layer=nn.ReLU6)`",
        rewrite=f"{__package__}._layers:ConvBNActivation",
    )(partial(import_target, f"{__package__}._layers:ConvBNActivation"))
