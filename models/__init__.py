"""The registry of model families. Each family has a subpackage, and no other package refers to one by name."""

from .architecture import Architecture
from .qwen_image.architecture import QwenImage
from .qwen_image.layered import QwenImageLayered
from .qwen_image21.architecture import QwenImage21
from .z_image.architecture import ZImage

_REGISTERED_ARCHITECTURES: list[Architecture] = [  # saved workflows depend on the order of the variants
    QwenImage(),
    QwenImage21(),
    ZImage(),
    QwenImageLayered(),
]

ARCHITECTURES = {architecture.family: architecture for architecture in _REGISTERED_ARCHITECTURES}
FAMILIES = {family.name: family for family in ARCHITECTURES}
VARIANTS = {variant.name: variant for architecture in _REGISTERED_ARCHITECTURES for variant in architecture.variants}
