"""Reference implementation of token weights, regions and NAG on diffusers' blocks, with a dense attention mask."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from unittest.mock import patch

import torch
import torch.nn.functional as F
from diffusers import QwenImagePipeline
from diffusers.models.transformers import transformer_qwenimage, transformer_qwenimage21, transformer_z_image


@dataclass
class ExtraPrompt:
    """A regional prompt with a `mask` over the target tokens, or the NAG negative prompt if `mask` is None."""

    text: torch.Tensor
    mask: torch.Tensor | None = None
    strength: float = 1
    lora: dict = field(default_factory=dict)  # weight delta by diffusers layer name


@dataclass
class GuidanceCase:
    x: torch.Tensor
    sigma: float
    text: torch.Tensor
    reference: torch.Tensor | None = None
    slot: int = 0
    weights: dict = field(default_factory=dict)  # by token index
    reference_weight: float = 1
    extra_prompts: tuple = ()
    nag: tuple = (5, 2.5, 0.25)


def apply_nag(positive, negative, scale, tau, alpha):
    """Apply normalized attention guidance. `positive` and `negative` have shape (B, L, channels)."""
    extrapolated = scale * positive - (scale - 1) * negative
    ratio = extrapolated.abs().sum(-1, keepdim=True) / positive.abs().sum(-1, keepdim=True)
    return alpha * extrapolated * ratio.clamp(max=tau) / ratio + (1 - alpha) * positive


def build_attention(case, names, first_token=0):
    """Return an attention function for `case`.

    `names` labels each key: "prompt", the index of an extra prompt, "reference", "target" or "rest".
    """
    where = {name: torch.tensor([label == name for label in names]) for name in [*names, "reference"]}
    negative = next(
        (prompt_index for prompt_index, extra_prompt in enumerate(case.extra_prompts) if extra_prompt.mask is None),
        None,
    )
    texts = ["prompt", *range(len(case.extra_prompts))]
    is_image = ~torch.stack([where[name] for name in texts]).any(0)

    def compute_weights(image_text):
        """Return the (query, key) weight matrix when the image tokens attend to the text `image_text`."""
        matrix = is_image.float().repeat(len(names), 1)
        for name in texts:
            queries = where[name] | (is_image & (name == image_text))
            matrix[queries[:, None] & where[name]] = 1
        for prompt_index, extra_prompt in enumerate(case.extra_prompts):
            if extra_prompt.mask is not None:
                block = (extra_prompt.strength * extra_prompt.mask)[:, None].expand(-1, int(where[prompt_index].sum()))
                matrix[where["target"][:, None] & where[prompt_index]] = block.flatten()
                matrix[where[prompt_index][:, None] & where["target"]] = extra_prompt.mask.repeat(
                    int(where[prompt_index].sum())
                )
        for token, weight in case.weights.items():
            matrix[:, where["prompt"].nonzero()[token - first_token]] *= weight
        matrix[:, where["reference"]] *= case.reference_weight
        return matrix

    def compute_attention(q, k, v, *_, **__):
        def attend_with_text(name):
            scores = torch.einsum("blhd,bshd->bhls", q, k) / math.sqrt(q.shape[-1])
            return torch.einsum(
                "bhls,bshd->blhd", (scores + compute_weights(name)[-q.shape[1] :].log()).softmax(-1), v
            ).flatten(2)

        out = attend_with_text("prompt")
        return (out if negative is None else apply_nag(out, attend_with_text(negative), *case.nag)).view_as(q)

    return compute_attention


def apply_masked_lora(stack, transformer, lora, get_mask):
    """Hook each layer in `lora` to compute y = Wx + m * (delta x), where m is `get_mask(layer name)`."""
    for name, delta in lora.items():
        add = lambda _, x, y, name=name, delta=delta: y + get_mask(name) * F.linear(x[0], delta)  # noqa: E731
        stack.enter_context(transformer.get_submodule(name).register_forward_hook(add))


def build_token_mask(names, prompt_index, extra_prompt):
    mask = torch.tensor([float(name == prompt_index) for name in names])
    mask[torch.tensor([name == "target" for name in names])] = extra_prompt.mask if "target" in names else 0
    return mask[:, None]


def repeat_labels(*parts):
    return [name for name, count in parts for _ in range(count)]


def run_qwen_image(transformer, case):
    """Run Qwen-Image on the concatenated prompts, each with the RoPE positions that it would have alone."""
    latents, texts = [case.x, case.reference], [case.text, *(extra_prompt.text for extra_prompt in case.extra_prompts)]
    packed = [QwenImagePipeline._pack_latents(latent, 1, 16, *latent.shape[-2:]) for latent in latents]
    text_labels = repeat_labels(
        *zip(["prompt", *range(len(case.extra_prompts))], [text.shape[1] for text in texts], strict=True)
    )
    image_labels = repeat_labels(("target", packed[0].shape[1]), ("reference", packed[1].shape[1]))
    restart_positions = lambda _, __, rope: (rope[0], torch.cat([rope[1][: t.shape[1]] for t in texts]))  # noqa: E731
    with ExitStack() as stack:
        attend = build_attention(case, text_labels + image_labels)
        stack.enter_context(patch.object(transformer_qwenimage, "dispatch_attention_fn", attend))
        stack.enter_context(transformer.pos_embed.register_forward_hook(restart_positions))
        for prompt_index, extra_prompt in enumerate(case.extra_prompts):
            masks = (
                [build_token_mask(names, prompt_index, extra_prompt) for names in (image_labels, text_labels)]
                if extra_prompt.lora
                else None
            )
            apply_masked_lora(
                stack, transformer, extra_prompt.lora, lambda name, masks=masks: masks["add_" in name or "txt_" in name]
            )
        shapes = [[(1, latent.shape[-2] // 2, latent.shape[-1] // 2) for latent in latents]]
        time = torch.tensor([case.sigma])
        (out,) = transformer(
            torch.cat(packed, 1), torch.cat(texts, 1), timestep=time, img_shapes=shapes, return_dict=False
        )
    return QwenImagePipeline._unpack_latents(out[:, : packed[0].shape[1]], *case.x.shape[-2:], vae_scale_factor=1)


class _StopForward(Exception):
    pass


def run_z_image(transformer, case):
    """Run Z-Image. Captions are refined separately; extra ones are appended, at the frames just before the image."""
    time, x = torch.tensor([1 - case.sigma]), list(case.x[:, :, None])
    length = case.text.shape[1] + -case.text.shape[1] % 32
    tokens, captions = case.x[0, 0].numel() // 4, []

    def capture_caption(_, __, out):
        captions.append(out)
        raise _StopForward

    for extra_prompt in case.extra_prompts:
        with ExitStack() as stack, transformer.context_refiner[-1].register_forward_hook(capture_caption):
            apply_masked_lora(stack, transformer, extra_prompt.lora, lambda name: "context_refiner" in name)
            try:
                transformer(x, time, list(extra_prompt.text))
            except _StopForward:
                continue
    image = repeat_labels(("target", tokens), ("rest", -tokens % 32))
    names = image + repeat_labels(
        ("prompt", length), *((prompt_index, caption.shape[1]) for prompt_index, caption in enumerate(captions))
    )
    positions = [torch.arange(length + 1 - caption.shape[1], length + 1) for caption in captions]
    # diffusers' RoPE lookup has no negative positions, so the main layers' frame indices are offset by 64.
    get_shifted_rope = lambda frames: transformer.rope_embedder(F.pad(frames[:, None] + 64, (0, 2)).int())  # noqa: E731

    def build_joint_forward(layer):
        def forward(hidden, _, rope, *rest):
            hidden = torch.cat([hidden, *captions], 1) if layer is transformer.layers[0] else hidden
            rope = torch.cat(
                [rope * get_shifted_rope(torch.zeros(1)), *(get_shifted_rope(frames)[None] for frames in positions)], 1
            )
            with patch.object(transformer_z_image, "dispatch_attention_fn", build_attention(case, names)):
                hidden = type(layer).forward(layer, hidden, None, rope, *rest)
            return hidden[:, : len(image) + length] if layer is transformer.layers[-1] else hidden

        return forward

    def build_weighted_forward(layer):
        def forward(*inputs):
            caption_attention = build_attention(replace(case, extra_prompts=()), repeat_labels(("prompt", length)))
            with patch.object(transformer_z_image, "dispatch_attention_fn", caption_attention):
                return type(layer).forward(layer, *inputs)

        return forward

    with ExitStack() as stack:
        for layer in transformer.context_refiner:
            stack.enter_context(patch.object(layer, "forward", build_weighted_forward(layer)))
        for layer in transformer.layers:
            stack.enter_context(patch.object(layer, "forward", build_joint_forward(layer)))
        for prompt_index, extra_prompt in enumerate(case.extra_prompts):
            masks = {"layers": names, "noise_refiner": image} if extra_prompt.lora else {}
            masks = {part: build_token_mask(labels, prompt_index, extra_prompt) for part, labels in masks.items()}
            apply_masked_lora(
                stack, transformer, extra_prompt.lora, lambda name, masks=masks: masks.get(name.partition(".")[0], 0)
            )
        (out,) = transformer(x, time, list(case.text), return_dict=False)
    return -torch.stack(out)[:, :, 0]


def run_qwen21(transformer, case):
    """Run Qwen-Image 2.1. Each extra prompt's keys and values come from a separate pass, with RoPE shifted to match."""
    shapes, time = [[(1, *latent.shape[-2:]) for latent in (case.reference, case.x)]], torch.tensor([case.sigma])
    reference_tokens, target = case.reference[0, 0].numel(), case.x[0, 0].numel()
    tokens = torch.cat([latent.flatten(2).mT for latent in (case.reference, case.x)], dim=1)
    start, original_dispatch = case.slot + reference_tokens, transformer_qwenimage21.dispatch_attention_fn

    def run_forward(text, compute_attention):
        text_tokens = text.shape[1] - case.slot
        is_image = torch.tensor(
            [[False] * case.slot + [True] * (reference_tokens // 4) + [False] * text_tokens + [True] * (target // 4)]
        )
        text = torch.cat(
            [text[:, : case.slot], text.new_zeros(1, reference_tokens // 4, text.shape[2]), text[:, case.slot :]], 1
        )

        def dispatch_attention(q, k, v, *args, **kwargs):
            out = original_dispatch(q, k, v, *args, **kwargs)
            if k.shape[1] == start + text_tokens + target:  # the last queries are the target tokens
                out[:, -target:] = compute_attention(q[:, -target:], k, v)
            return out

        with patch.object(transformer_qwenimage21, "dispatch_attention_fn", dispatch_attention):
            return transformer(tokens, text, time, shapes, is_image, return_dict=False)[0][:, -target:]

    def compute_suffix_kv(extra_prompt):
        kv_pairs, text_tokens = [], extra_prompt.text.shape[1] - case.slot
        frequencies = 10000 ** -(torch.arange(0, 16, 2) / 16)  # the first 16 channels are the frame axis
        angles = F.pad((case.text.shape[1] - extra_prompt.text.shape[1]) * frequencies, (0, 56))

        def capture_kv(q, k, v):
            pairs = torch.view_as_complex(k[:, start : start + text_tokens].unflatten(-1, (-1, 2)).contiguous())
            kv_pairs.append(
                (torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2), v[:, start : start + text_tokens])
            )
            return q

        with ExitStack() as stack:
            suffix_mask = torch.tensor([0.0] * start + [1] * text_tokens + [0] * target)[:, None]
            apply_masked_lora(stack, transformer, extra_prompt.lora, lambda _: suffix_mask)
            run_forward(extra_prompt.text, capture_kv)
        return kv_pairs

    suffixes = [compute_suffix_kv(extra_prompt) for extra_prompt in case.extra_prompts]
    prefix_labels = repeat_labels(
        ("rest", case.slot), ("reference", reference_tokens), ("prompt", case.text.shape[1] - case.slot)
    )
    extra_labels = repeat_labels(
        *((prompt_index, suffix[0][0].shape[1]) for prompt_index, suffix in enumerate(suffixes))
    )
    guided_attention = build_attention(case, prefix_labels + extra_labels + ["target"] * target, first_token=case.slot)

    def compute_attention(q, k, v):
        pairs = [suffix.pop(0) for suffix in suffixes]
        k, v = (
            torch.cat([x[:, :-target], *(pair[index] for pair in pairs), x[:, -target:]], 1)
            for index, x in enumerate((k, v))
        )
        return guided_attention(q, k, v)

    with ExitStack() as stack:
        for prompt_index, extra_prompt in enumerate(case.extra_prompts):
            mask = (
                build_token_mask(prefix_labels + ["target"] * target, prompt_index, extra_prompt)
                if extra_prompt.lora
                else None
            )
            apply_masked_lora(stack, transformer, extra_prompt.lora, lambda _, mask=mask: mask)
        return run_forward(case.text, compute_attention).mT.reshape(case.x.shape)
