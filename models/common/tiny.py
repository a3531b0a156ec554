"""Configuration shared by the tiny models. They have few layers and heads, and otherwise match the released models."""

from typing import Any

from ...utils.dependencies import import_from_diffusers

Components = dict[str, Any]  # the arguments of a diffusers pipeline

TEXT_WIDTH = 256

# Duplicated on purpose: the tiny models are used to verify the variants' schedules, so they must not import them.
QWEN_SCHEDULER = {
    "use_dynamic_shifting": True,
    "base_shift": 0.5,
    "max_shift": 0.9,
    "base_image_seq_len": 256,
    "max_image_seq_len": 8192,
    "shift_terminal": 0.02,
}
CHAT_TEMPLATE = """{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content if message.content is string else message.content | map(attribute='text') | join }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def build_language_config(vocabulary_size: int, **rope: object) -> dict[str, Any]:
    return {
        "vocab_size": vocabulary_size,
        "hidden_size": TEXT_WIDTH,
        "intermediate_size": 256,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", **rope},
    }


def build_scheduler(**config: object) -> Any:
    return import_from_diffusers("FlowMatchEulerDiscreteScheduler")(**config)
