"""The official pipelines' prompt templates and text encoder settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field

MAX_PROMPT_TOKENS = 4096

VISION_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"


@dataclass(frozen=True)
class PromptTemplate:
    system: str | None
    drop_count: int  # the number of leading tokens that are not passed to the transformer
    image_placeholder: str = ""  # a format string for reference {n}
    image_separator: str = ""
    empty_prompt: str = ""
    empty_negative: str = " "

    def get_prefix_and_suffix(self, image_count: int) -> tuple[str, str]:
        """Return the chat template's text before and after the user's prompt."""
        system = f"<|im_start|>system\n{self.system}<|im_end|>\n" if self.system else ""
        placeholders = self.image_separator.join(self.image_placeholder.format(n=n + 1) for n in range(image_count))
        return f"{system}<|im_start|>user\n{placeholders}", "<|im_end|>\n<|im_start|>assistant\n"


@dataclass(frozen=True, eq=False)
class TextEncoderConfig:
    label: str
    comfyui_name: str  # the attribute that holds it in ComfyUI's CLIP
    skipped_layers: int = 0
    final_norm: bool = False
    has_image_slots: bool = False  # vision tokens are removed from the embedding and replaced by reference latents
    image_processor: Mapping[str, object] = field(default_factory=dict)  # arguments of Qwen2VLImageProcessor


QWEN25_VL = TextEncoderConfig(
    "Qwen2.5-VL",
    "qwen25_7b",
    final_norm=True,
    image_processor={"size": {"shortest_edge": 3136, "longest_edge": 12845056}},
)
QWEN3_VL = TextEncoderConfig(
    "Qwen3-VL",
    "qwen3vl_8b",
    has_image_slots=True,
    # The processor's resize enlarges small images, so the image slots would not match the latents.
    image_processor={"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "do_resize": False},
)
QWEN3 = TextEncoderConfig("Qwen3", "qwen3_4b", skipped_layers=1)
