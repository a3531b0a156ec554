// Converts model loaders: to a Plumbline loader if no setting is lost, and otherwise by inserting Patch Model.
import {
  SamplingJob,
  describeModels,
  listModelFiles,
  attachesSamplingConfig,
  isPlumblineModel,
  loadsSupportedModel,
} from "./models.js";
import { WorkflowNode } from "./node.js";
import { checkConvertible } from "./supported_inputs.js";
import {
  findUpstreamNodes,
  isSwitch,
  isRoutingNode,
  findProducers,
  isSameSource,
  getUniqueItem,
  findConsumers,
  deduplicate,
  resolveTargets,
} from "./traversal.js";

const COMPATIBLE_CLIP_CONSUMERS = /^(CLIPTextEncode|TextEncodeQwenImage(Edit|EditPlus|21)|PlumblineEncode)$/;

const findModelSlot = ({ json }) => json.outputs?.findIndex(({ type }) => type === "MODEL") ?? -1;
const isLoader = (node) =>
  !node.subgraph && findModelSlot(node) >= 0 && !node.json.inputs?.some(({ type }) => type === "MODEL");
const hasCompatibleClipConsumers = (loader) =>
  findConsumers(loader, "CLIP").every(({ type }) => COMPATIBLE_CLIP_CONSUMERS.test(type));

/** Converts the supported loaders, and returns the reasons for which others were skipped. */
export function convertLoaders(workflow) {
  const jobs = SamplingJob.findAll(workflow);
  const findLoaderJobs = (loader) => jobs.filter((job) => job.loaders.includes(loader));
  const loaders = workflow.nodes.filter((node) => isLoader(node) && !isRoutingNode(node) && node.type !== "GetNode");
  const skipReasons = new Map(loaders.map((loader) => [loader, getSkipReason(loader, findLoaderJobs(loader))]));
  const supportedLoaders = loaders.filter((loader) => !attachesSamplingConfig(loader) && !skipReasons.get(loader));
  for (const loader of supportedLoaders) {
    const loaderJobs = findLoaderJobs(loader);
    const lastNode = findLastSwitch(loader, supportedLoaders);
    if (resolveTargets(lastNode).some(({ target }) => target.type === "PlumblinePatchModel")) continue;
    if (loaderJobs.length && loaderJobs.every((job) => isPlumblineModel(job.model))) continue;
    const values = { variant: inferVariant(loader, loaderJobs) };
    const otherJobs = jobs.filter((job) => !loaderJobs.includes(job));
    const isReplaced =
      lastNode === loader &&
      (replaceCheckpointLoader(loader, values) || mergeFileLoaders(loader, values, loaderJobs, otherJobs));
    if (!isReplaced) insertPatchModel(lastNode, values);
  }
  return deduplicate([...skipReasons.values()].filter(Boolean));
}

function getSkipReason(loader, jobs) {
  if (attachesSamplingConfig(loader)) return undefined;
  const name = `${listModelFiles(loader)[0] ?? "The model"} in ${loader.type}`;
  if (!loadsSupportedModel(loader, jobs))
    return `${name} is not Qwen-Image, Qwen-Image-Edit, Qwen-Image 2.1 or Z-Image.`;
  if (/nunchaku/i.test(loader.type)) return `${name} requires Nunchaku's kernels, which Plumbline does not support.`;
  const marigoldNode = loader.graph.workflow.nodes.find(
    (node) => /^Marigold/.test(node.type) && findUpstreamNodes(node.getOutput()).includes(loader),
  );
  if (marigoldNode) return `${marigoldNode.type} uses ${name} in a way that no official pipeline supports.`;
}

/**
 * Returns the value for `variant`. Edit checkpoints have the same keys and shapes as Qwen-Image, so if the file name is
 * ambiguous, the encoder node types decide.
 */
function inferVariant(loader, jobs) {
  const types = jobs.flatMap((job) => findUpstreamNodes(job.positive, "CONDITIONING")).map(({ type }) => type);
  const hasReferenceImage = (node) =>
    /^TextEncodeQwenImageEdit/.test(node.type) && (node.getInputLink("image") || node.getInputLink("image1"));
  const editVariants = describeModels(loader, jobs).map(
    (model) => model.edit_variants.find(([type]) => types.includes(type))?.[1],
  );
  return (jobs.some((job) => job.encoders.some(hasReferenceImage)) && getUniqueItem(editVariants)) || "auto";
}

/**
 * Returns the last switch after `loader` that selects only among `supportedLoaders`, or else `loader`. Users mute the
 * unselected loaders, and a Patch Model directly after a muted loader would fail validation.
 */
function findLastSwitch(loader, supportedLoaders) {
  const hasOnlySupportedLoaders = (link) =>
    findProducers(link, "MODEL").every((producer) => supportedLoaders.includes(producer));
  const visitedNodes = new Set([loader]);
  for (const node of visitedNodes) {
    const nextNode = getUniqueItem(node.getOutputLinks(Math.max(findModelSlot(node), 0)).map(({ target }) => target));
    if (
      nextNode &&
      isRoutingNode(nextNode) &&
      nextNode.getOutputLinks().length &&
      hasOnlySupportedLoaders(nextNode.getOutput())
    )
      visitedNodes.add(nextNode);
  }
  return [...visitedNodes].findLast(isSwitch) ?? loader;
}

function replaceCheckpointLoader(loader, values) {
  const usesClipAndVae = [1, 2].every((slot) => loader.getOutputLinks(slot).length);
  if (
    loader.type !== "CheckpointLoaderSimple" ||
    !usesClipAndVae ||
    !hasCompatibleClipConsumers(loader) ||
    !checkConvertible(loader)
  )
    return false;
  WorkflowNode.replace(loader, "PlumblineLoadCheckpoint", values).copyInputs(loader, { ckpt_name: "ckpt_name" });
  loader.remove();
  return true;
}

function findVaeLoaders(job) {
  const vaeConsumers = [...job.encoders, ...findConsumers(job.sampler, "LATENT")];
  return vaeConsumers.flatMap((node) => findProducers(node.getInputLink("vae"), "VAE"));
}

/**
 * Merges UNETLoader, CLIPLoader and VAELoader into Load Files, if they share a graph and a mode, serve no other model,
 * and have default settings. Returns whether it did.
 */
function mergeFileLoaders(loader, values, jobs, otherJobs) {
  const [clip, vae] = [(job) => job.clipLoaders, findVaeLoaders].map((getComponentLoaders) => {
    const componentLoader = getUniqueItem(jobs.flatMap(getComponentLoaders));
    const isExclusive =
      componentLoader?.graph === loader.graph &&
      componentLoader.mode === loader.mode &&
      !otherJobs.flatMap(getComponentLoaders).includes(componentLoader);
    return isExclusive ? componentLoader : undefined;
  });
  if (loader.type !== "UNETLoader" || clip?.type !== "CLIPLoader" || vae?.type !== "VAELoader") return false;
  if (!hasCompatibleClipConsumers(clip) || jobs.some((job) => job.loaders.length > 1 || job.usesForeignTemplate))
    return false;
  if (!checkConvertible(loader, clip, vae)) return false;
  const filesLoader = WorkflowNode.replace(loader, "PlumblineLoadFiles", values);
  filesLoader.copyInputs(loader, { model_name: "unet_name" });
  loader.remove();
  for (const [componentLoader, inputName, outputName] of [
    [clip, "clip_name", "CLIP"],
    [vae, "vae_name", "VAE"],
  ]) {
    filesLoader.copyInputs(componentLoader, { [inputName]: inputName });
    componentLoader.redirectOutput(filesLoader.getNamedOutput(outputName));
    componentLoader.mergeInto(filesLoader);
  }
  return true;
}

function insertPatchModel(sourceNode, values) {
  const slot = Math.max(findModelSlot(sourceNode), 0);
  const patchNode = WorkflowNode.create("PlumblinePatchModel", sourceNode, values);
  sourceNode.redirectOutput(patchNode.getOutput(), slot);
  patchNode.connect("model", { ...sourceNode.getOutput(slot), type: "MODEL" });
  sourceNode.graph.workflow.log.addInsertion(patchNode, `after ${sourceNode.type}`);
}

export function convertLoras(workflow) {
  for (const oldNode of workflow
    .findNodesByType("LoraLoaderModelOnly", "LoraLoader")
    .filter((node) => isPlumblineModel(node.getInputLink("model")))) {
    const strengths = ["strength_model", "strength_clip"];
    const links = strengths.map((name) => oldNode.getInputLink(name));
    const hasEqualStrengths =
      isSameSource(...links) &&
      (links[0] || getUniqueItem(strengths.map((name) => oldNode.values[name])) !== undefined);
    if ((oldNode.getOutputLinks(1).length && !hasEqualStrengths) || !checkConvertible(oldNode)) continue;
    const lora = WorkflowNode.replace(oldNode, "PlumblineLoadLora");
    lora.copyInputs(oldNode, { model: "model", lora_name: "lora_name", strength: "strength_model" });
    if (lora.getOutputLinks(1).length) lora.copyInputs(oldNode, { clip: "clip" });
    oldNode.remove();
  }
}
