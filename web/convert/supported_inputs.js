// Decides whether a built-in node can be replaced without losing a setting.
import { getInputGroup } from "../utils.js";
import { SEED_CONTROL } from "./definitions.js";
import { resolveSources, resolveValues } from "./traversal.js";

const FUN_CONTROLNET_INPUTS = ["model", "model_patch", "vae", "image", "strength", "start_percent", "end_percent"];
const EMPTY_LATENT_INPUTS = ["width", "height", "batch_size"];
const SAMPLER_INPUTS = ["model", "positive", "negative", "latent_image"];

/** The inputs that the rules copy or check. Any other input must be unlinked and at its default value. */
const HANDLED_INPUTS = {
  UNETLoader: ["unet_name"],
  CLIPLoader: ["clip_name", "type"],
  VAELoader: ["vae_name"],
  CheckpointLoaderSimple: ["ckpt_name"],
  LoraLoader: ["model", "clip", "lora_name", "strength_model", "strength_clip"],
  LoraLoaderModelOnly: ["model", "lora_name", "strength_model"],
  ModelSamplingAuraFlow: ["model", "shift"],
  CFGNorm: ["model"],
  QwenImage21Cache: ["model"],
  ModelPatchLoader: ["name"],
  QwenImageDiffsynthControlnet: FUN_CONTROLNET_INPUTS,
  ZImageFunControlnet: FUN_CONTROLNET_INPUTS,
  ControlNetLoader: ["control_net_name"],
  ControlNetApplyAdvanced: [
    "positive",
    "negative",
    "control_net",
    "vae",
    "image",
    "strength",
    "start_percent",
    "end_percent",
  ],
  CLIPTextEncode: ["clip", "text"],
  TextEncodeQwenImageEdit: ["clip", "vae", "prompt", "image"],
  TextEncodeQwenImageEditPlus: ["clip", "vae", "prompt", "image1", "image2", "image3"],
  TextEncodeQwenImage21: ["clip", "vae", "prompt", "negative_prompt", "resolution", "images"],
  ConditioningZeroOut: ["conditioning"],
  FluxKontextMultiReferenceLatentMethod: ["conditioning", "reference_latents_method"],
  FluxKontextImageScale: ["image"],
  EmptyLatentImage: EMPTY_LATENT_INPUTS,
  EmptySD3LatentImage: EMPTY_LATENT_INPUTS,
  VAEEncode: ["pixels", "vae"],
  VAEDecode: ["samples", "vae"],
  KSampler: [...SAMPLER_INPUTS, "seed", "steps", "cfg", "sampler_name", "scheduler", "denoise"],
  SamplerCustomAdvanced: ["noise", "guider", "sampler", "sigmas", "latent_image"],
  RandomNoise: ["noise_seed"],
  CFGGuider: ["model", "positive", "negative", "cfg"],
  KSamplerSelect: ["sampler_name"],
  ManualSigmas: ["sigmas"],
  BasicScheduler: ["model", "scheduler", "steps", "denoise"],
};

/** Returns a phrase, such as "targets is 3", for each setting of `node` that no rule handles. */
function listUnhandledSettings(node) {
  const isHandled = (name) => name === SEED_CONTROL || HANDLED_INPUTS[node.type].includes(getInputGroup(name));
  const widgetSettings = node.widgets
    .filter(({ name }) => !isHandled(name))
    .flatMap(({ name, defaultValue }) =>
      resolveValues(node, name)
        .filter((value) => value === undefined || value !== defaultValue)
        .map((value) => `${name} is ${value ?? "linked"}`),
    );
  const socketSettings = node.inputLinks
    .filter((link) => !isHandled(link.socket.name) && !(link.socket.name in node.values) && resolveSources(link).length)
    .map(({ socket }) => `${socket.name} is linked`);
  return [...widgetSettings, ...socketSettings];
}

/** Returns whether a rule may remove all of `nodes`, and logs the settings that prevent it. */
export function checkConvertible(...nodes) {
  const blockedNodes = nodes
    .map((node) => [node, listUnhandledSettings(node)])
    .filter(([, settings]) => settings.length);
  for (const [node, settings] of blockedNodes) node.graph.workflow.log.addUnsupported(node, settings);
  return blockedNodes.length === 0;
}
