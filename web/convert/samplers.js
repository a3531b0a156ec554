// Converts samplers and decoders. A template's sampler and schedule become the official ones; custom ones are
// preserved.
import { isPlumblineType } from "../utils.js";
import { describeFile, findPlumblineJobs } from "./models.js";
import { WorkflowNode } from "./node.js";
import { checkConvertible } from "./supported_inputs.js";
import {
  findUpstreamNodes,
  findSourceNode,
  resolveSources,
  resolveTargets,
  resolveValue,
  resolveValues,
} from "./traversal.js";

const GUIDER_INPUTS = { model: "model", positive: "positive", negative: "negative" };
const SCHEDULE_INPUTS = { steps: "steps", denoise: "denoise" };
const SEED_CONTROL_INPUT = { control_after_generate: "control_after_generate" };

const isTemplateSampler = (name, job) =>
  name === "euler" || job.models.some((model) => model.template_samplers.includes(name));
const hasCfgBelowOne = (node) => resolveValues(node, "cfg").some((cfg) => cfg < 1); // true CFG needs a scale >= 1

export function convertSamplers(workflow) {
  for (const job of findPlumblineJobs(workflow)) {
    if (job.sampler.type === "KSampler" && !hasCfgBelowOne(job.sampler)) convertKSampler(job);
    if (job.sampler.type === "SamplerCustomAdvanced") convertCustomSampler(job);
  }
}

function convertKSampler(job) {
  const oldNode = job.sampler;
  if (resolveValue(oldNode, "scheduler") !== "simple" || !checkConvertible(oldNode)) return addTrueCfg(oldNode, job);
  if (isTemplateSampler(resolveValue(oldNode, "sampler_name"), job)) {
    const sampler = WorkflowNode.replace(oldNode, "PlumblineSampler");
    sampler.copyInputs(oldNode, {
      ...GUIDER_INPUTS,
      ...SCHEDULE_INPUTS,
      ...SEED_CONTROL_INPUT,
      latent: "latent_image",
      seed: "seed",
      true_cfg_scale: "cfg",
    });
  } else {
    const sampler = WorkflowNode.replace(oldNode, "SamplerCustom");
    const [samplerSelect, scheduler] = ["KSamplerSelect", "PlumblineScheduler"].map((type) =>
      WorkflowNode.create(type, oldNode),
    );
    samplerSelect.copyInputs(oldNode, { sampler_name: "sampler_name" });
    scheduler.copyInputs(oldNode, { ...SCHEDULE_INPUTS, model: "model", latent: "latent_image" });
    sampler.copyInputs(oldNode, {
      ...GUIDER_INPUTS,
      ...SEED_CONTROL_INPUT,
      latent_image: "latent_image",
      noise_seed: "seed",
      cfg: "cfg",
    });
    sampler.connect("sampler", samplerSelect.getOutput());
    sampler.connect("sigmas", scheduler.getOutput());
    oldNode.graph.workflow.log.addInsertion(scheduler, "to apply the official schedule to your custom sampler");
    addTrueCfg(sampler, job);
  }
  oldNode.remove();
}

/** Inserts True CFG before `sampler`, unless one is upstream or the family's official rule is plain CFG. */
function addTrueCfg(sampler, job) {
  const model = sampler.getInputLink("model");
  const hasPlainCfg = job.models.length > 0 && job.models.every((model) => model.has_plain_cfg);
  if (hasPlainCfg || findUpstreamNodes(model, "MODEL").some(({ type }) => type === "PlumblineTrueCFG")) return;
  const trueCfgNode = WorkflowNode.create("PlumblineTrueCFG", sampler);
  trueCfgNode.connect("model", model);
  sampler.connect("model", trueCfgNode.getOutput());
  sampler.graph.workflow.log.addInsertion(trueCfgNode, `to apply the official CFG rule to ${sampler.type}`);
}

function convertCustomSampler(job) {
  const oldNode = job.sampler;
  const [noise, guider, samplerSelect, sigmas] = ["noise", "guider", "sampler", "sigmas"].map(
    (name) => oldNode.getInputLink(name)?.origin,
  );
  if (
    noise?.type !== "RandomNoise" ||
    guider?.type !== "CFGGuider" ||
    samplerSelect?.type !== "KSamplerSelect" ||
    !sigmas
  )
    return;
  if (
    !isTemplateSampler(resolveValue(samplerSelect, "sampler_name"), job) ||
    hasCfgBelowOne(guider) ||
    resolveTargets(oldNode, 1).length
  )
    return;
  if (!checkConvertible(oldNode, noise, guider, samplerSelect)) return;
  const isSimple = sigmas.type === "BasicScheduler" && resolveValue(sigmas, "scheduler") === "simple";
  const officialStepCount = getOfficialStepCount(sigmas, job);
  const sampler = WorkflowNode.replace(oldNode, "PlumblineSampler");
  sampler.copyInputs(oldNode, { latent: "latent_image" });
  sampler.copyInputs(noise, { seed: "noise_seed", ...SEED_CONTROL_INPUT });
  sampler.copyInputs(guider, { ...GUIDER_INPUTS, true_cfg_scale: "cfg" });
  if (isSimple && checkConvertible(sigmas)) sampler.copyInputs(sigmas, SCHEDULE_INPUTS);
  else if (officialStepCount && checkConvertible(sigmas)) sampler.values.steps = officialStepCount;
  else sampler.copyInputs(oldNode, { sigmas: "sigmas" });
  oldNode.remove();
  for (const mergedNode of [noise, guider, samplerSelect, sigmas]) mergedNode.mergeInto(sampler);
}

/** Returns the step count if the node `sigmas` lists the official sigmas of the job's variant. */
function getOfficialStepCount(sigmas, job) {
  const values =
    sigmas.type === "ManualSigmas" &&
    resolveValue(sigmas, "sigmas")
      ?.match(/[\d.]+/g)
      ?.map(Number);
  const isOfficial = (variant) => String(variant?.fixed_sigmas) === String(values);
  return values && job.variants.length && job.variants.every(isOfficial) ? values.length - 1 : undefined;
}

/** A remaining shift node has a custom value, so new nodes use the model's schedule even with a distillation LoRA. */
export function useModelScheduleIfShifted(workflow) {
  for (const node of workflow.findNodesByType("PlumblineSampler", "PlumblineScheduler").filter(({ isNew }) => isNew)) {
    const isShifted = findUpstreamNodes(node.getInputLink("model"), "MODEL").some(
      ({ type, isActive }) => isActive && type.startsWith("ModelSampling"),
    );
    if (isShifted) node.values.schedule = "model";
  }
}

export function convertDecoders(workflow) {
  const samplers = findPlumblineJobs(workflow).map((job) => job.sampler);
  for (const oldNode of workflow.findNodesByType("VAEDecode")) {
    const origins = resolveSources(oldNode.getInputLink("samples")).map(({ origin }) => origin);
    // Decode rejects a VAE of another architecture, such as an upscaling VAE.
    const vae = findSourceNode(oldNode.getInputLink("vae"));
    const isSupportedVae =
      isPlumblineType(vae?.type) ||
      (vae?.type === "VAELoader" && describeFile(vae, resolveValue(vae, "vae_name")).is_supported_vae);
    if (!origins.length || !origins.every((origin) => samplers.includes(origin)) || !isSupportedVae) continue;
    if (!checkConvertible(oldNode)) continue;
    WorkflowNode.replace(oldNode, "PlumblineDecode").copyInputs(oldNode, { samples: "samples", vae: "vae" });
    oldNode.remove();
  }
}
