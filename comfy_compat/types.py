"""Type aliases for the plain containers that ComfyUI passes around."""

from typing import Any

Options = dict[str, Any]  # transformer_options, or the model_options that hold them
Cond = dict[str, Any]  # one entry of a CONDITIONING, as the samplers hold it
Branches = dict[str, list[Cond]]  # a guider's conditionings by name, such as "positive" and "negative"
