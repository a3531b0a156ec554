// Merges the positive and negative text encoders and the latent source into one Encode node.
import { NodeDefinition } from "./definitions.js";
import { attachesSamplingConfig, isPlumblineModel, findPlumblineJobs } from "./models.js";
import { WorkflowNode } from "./node.js";
import { checkConvertible } from "./supported_inputs.js";
import {
  findUpstreamNodes,
  findProducers,
  isSameSource,
  getUniqueItem,
  findSourceNode,
  resolveTargets,
  resolveSources,
  findConsumers,
  deduplicate,
  resolveValue,
  resolveValues,
} from "./traversal.js";

/** The name of the prompt widget of each built-in encoder. */
const PROMPT_WIDGETS = {
  CLIPTextEncode: "text",
  TextEncodeQwenImageEdit: "prompt",
  TextEncodeQwenImageEditPlus: "prompt",
  TextEncodeQwenImage21: "prompt",
};
const WILDCARD = /\{[^{}]*\|[^{}]*\}/; // built-in encoders expand {a|b} at random, and Encode reads it literally
const DEFAULT_RESOLUTION = 1024;

const getImageNumber = ({ socket }) => Number(socket.name.match(/\d*$/)[0] || 1);
const listImageLinks = (encoder) =>
  encoder.inputLinks
    .filter(({ socket }) => socket.name.startsWith("image"))
    .sort((a, b) => getImageNumber(a) - getImageNumber(b));
const findEncoder = (link) => getUniqueItem(findProducers(link, "CONDITIONING"));
const dependsOn = (link, node) => findUpstreamNodes(link).includes(node);

export function convertPrompts(workflow) {
  const allJobs = findPlumblineJobs(workflow);
  for (const encoder of workflow.findNodesByType(...Object.keys(PROMPT_WIDGETS))) {
    const jobs = allJobs.filter((job) => findUpstreamNodes(job.positive, "CONDITIONING").includes(encoder));
    if (jobs.length && isEncoderConvertible(encoder, jobs)) convertEncoder(encoder, jobs, allJobs);
  }
}

/** Returns whether Encode can reproduce `encoder` in `jobs`. Layered's built-in graph passes its image differently. */
function isEncoderConvertible(encoder, jobs) {
  const isVisionOnly = listImageLinks(encoder).length && !encoder.getInputLink("vae");
  const needsBuiltinEncoder = jobs.some((job) => job.isLayered || job.usesForeignTemplate);
  const prompts = [PROMPT_WIDGETS[encoder.type], "negative_prompt"].flatMap((name) => resolveValues(encoder, name));
  const hasWildcard = prompts.some((text) => WILDCARD.test(text));
  const maxReferences = new NodeDefinition(encoder.graph.workflow.objectInfo, "PlumblineEncode").listMembers(
    "images",
  ).length;
  const hasTooManyImages = listImageLinks(encoder).some((link) => getImageNumber(link) > maxReferences);
  const hasComputedResolution = "resolution" in encoder.values && resolveValue(encoder, "resolution") === undefined;
  if (
    !encoder.getInputLink("clip") ||
    isVisionOnly ||
    needsBuiltinEncoder ||
    hasWildcard ||
    hasTooManyImages ||
    hasComputedResolution
  )
    return false;
  return checkConvertible(encoder);
}

function convertEncoder(oldNode, jobs, allJobs) {
  const [model, vae, negative] = [
    findSharedModel(oldNode, jobs),
    findVae(oldNode, jobs),
    findNegativeEncoder(oldNode, jobs, allJobs),
  ];
  const imageLinks = listImageLinks(oldNode);
  const encodesBothPrompts = oldNode.type === "TextEncodeQwenImage21";
  const keepsNegative =
    !encodesBothPrompts && !negative && jobs.some((job) => job.negative && findEncoder(job.negative) !== oldNode);
  if (!model || !vae || (imageLinks.length && keepsNegative)) return; // both prompts need the same references

  const encode = WorkflowNode.replace(
    oldNode,
    "PlumblineEncode",
    imageLinks.length ? { reference_size: "official" } : {},
  );
  encode.connect("model", model);
  encode.connect("vae", vae);
  encode.copyInputs(oldNode, {
    clip: "clip",
    prompt: PROMPT_WIDGETS[oldNode.type],
    ...(encodesBothPrompts && { negative_prompt: "negative_prompt" }),
  });
  for (const link of imageLinks) encode.connect(`images.image${getImageNumber(link)}`, link);
  if (encodesBothPrompts) applyResolution(encode, resolveValue(oldNode, "resolution"));
  oldNode.remove();
  if (negative) mergeNegativeEncoder(encode, negative);
  else removeZeroedNegative(encode, jobs);
  if (!encode.getOutputLinks(encode.findOutputSlot("LATENT")).length) mergeLatentNode(encode, jobs);
  const [job, ...otherJobs] = jobs;
  const isDirectlyConnected = !otherJobs.length && job.positive.origin === encode && isSameSource(job.model, model);
  if (isDirectlyConnected) job.guider.connect("model", encode.getNamedOutput("MODEL"));
}

/** Returns the last model link that all `jobs` share, that is in the graph of `encoder`, and that creates no cycle. */
function findSharedModel(encoder, jobs) {
  const chain = new Set([jobs[0].model]);
  for (const link of chain) if (link?.origin.getInputLink("model")) chain.add(link.origin.getInputLink("model"));
  const loaders = findUpstreamNodes(jobs[0].model, "MODEL").filter(attachesSamplingConfig);
  const isShared = (link) =>
    jobs.every((job) =>
      resolveSources(link).every(({ origin }) => findUpstreamNodes(job.model, "MODEL").includes(origin)),
    );
  return [...chain, ...loaders.map((node) => node.getOutput())].find(
    (link) =>
      link.origin.graph === encoder.graph && isPlumblineModel(link) && isShared(link) && !dependsOn(link, encoder),
  );
}

function findVae(encoder, jobs) {
  const decoders = jobs.flatMap((job) => findConsumers(job.sampler, "LATENT"));
  const links = [encoder, ...decoders].map((node) => node.getInputLink("vae")).filter(Boolean);
  return [...links, ...links.flatMap(resolveSources)].find((link) => link.origin.graph === encoder.graph);
}

/** Returns the negative prompt's encoder, if it matches `encoder` and is used only as the negative of `jobs`. */
function findNegativeEncoder(encoder, jobs, allJobs) {
  const negativeEncoder = getUniqueItem(jobs.map((job) => findEncoder(job.negative)));
  if (!negativeEncoder || negativeEncoder === encoder || encoder.type === "TextEncodeQwenImage21") return undefined;
  if (
    negativeEncoder.type !== encoder.type ||
    negativeEncoder.graph !== encoder.graph ||
    negativeEncoder.mode !== encoder.mode
  )
    return undefined;
  const hasOtherConsumers = allJobs.some((job) => !jobs.includes(job) && job.encoders.includes(negativeEncoder));
  const isAlsoPositive = jobs.some((job) => findUpstreamNodes(job.positive, "CONDITIONING").includes(negativeEncoder));
  const sharedClipLoader = getUniqueItem(
    [negativeEncoder, encoder].flatMap((node) => findProducers(node.getInputLink("clip"), "CLIP")),
  );
  const hasSameImages = listImageLinks(negativeEncoder).every((link) =>
    isSameSource(link, encoder.getInputLink(link.socket.name)),
  );
  return !hasOtherConsumers &&
    !isAlsoPositive &&
    sharedClipLoader &&
    hasSameImages &&
    isEncoderConvertible(negativeEncoder, jobs)
    ? negativeEncoder
    : undefined;
}

function mergeNegativeEncoder(encode, negativeEncoder) {
  encode.copyInputs(negativeEncoder, { negative_prompt: PROMPT_WIDGETS[negativeEncoder.type] });
  negativeEncoder.redirectOutput(encode.getNamedOutput("negative"));
  negativeEncoder.mergeInto(encode);
  delete encode.json.title; // the title described only the positive prompt
}

/** The official pipelines use an empty prompt where the templates use zeros. */
function removeZeroedNegative(encode, jobs) {
  for (const zeroOutNode of deduplicate(jobs.flatMap((job) => findUpstreamNodes(job.negative, "CONDITIONING")))) {
    if (zeroOutNode.type !== "ConditioningZeroOut" || zeroOutNode.getInputLink("conditioning")?.origin !== encode)
      continue;
    if (jobs.some((job) => findUpstreamNodes(job.positive, "CONDITIONING").includes(zeroOutNode))) continue;
    if (!checkConvertible(zeroOutNode)) continue;
    zeroOutNode.redirectOutput(encode.getNamedOutput("negative"));
    zeroOutNode.mergeInto(encode);
  }
}

/**
 * TextEncodeQwenImage21 scales its references and its latent to an area of `resolution` squared. 0 disables scaling.
 */
function applyResolution(encode, resolution) {
  const firstImageLink = listImageLinks(encode).find((link) => resolveSources(link).length);
  if (resolution === DEFAULT_RESOLUTION) return;
  if (!firstImageLink) return resolution && setCustomSize(encode, resolution, resolution);
  Object.assign(encode.values, {
    output_size: "same_as_image",
    reference_size: resolution ? "match_sampler" : "original",
  });
  if (!resolution) return;
  const scaleNode = WorkflowNode.create("ImageScaleToTotalPixels", encode, {
    upscale_method: "lanczos",
    megapixels: (resolution / DEFAULT_RESOLUTION) ** 2,
    resolution_steps: 32,
  });
  scaleNode.connect("image", firstImageLink);
  encode.connect(firstImageLink.socket.name, scaleNode.getOutput());
  encode.graph.workflow.log.addInsertion(scaleNode, `for a resolution of ${resolution}`);
}

function setCustomSize(encode, width, height) {
  Object.assign(encode.values, { output_size: "custom", "output_size.width": width, "output_size.height": height });
}

const SIZE_INPUTS = { "output_size.width": "width", "output_size.height": "height", batch_size: "batch_size" };

/** Merges the node that creates the first sampler's latent into `encode`. */
function mergeLatentNode(encode, jobs) {
  const latentNodes = jobs.map((job) => findSourceNode(job.latent));
  const oldNode = latentNodes.find(
    (node) => node?.graph === encode.graph && !node.inputLinks.some((link) => dependsOn(link, encode)),
  );
  const latentJobs = jobs.filter((_, index) => latentNodes[index] === oldNode);
  if (oldNode?.mode !== encode.mode) return;
  const isEmpty = ["EmptyLatentImage", "EmptySD3LatentImage"].includes(oldNode.type);
  const pixels = oldNode.type === "VAEEncode" && oldNode.getInputLink("pixels");
  if (!isEmpty && !pixels) return;
  const isExclusive = resolveTargets(oldNode).every((link) => latentJobs.some((job) => job.latent === link));
  const links = isExclusive ? oldNode.getOutputLinks() : latentJobs.map((job) => job.latent);
  if (links.some((link) => link.origin !== oldNode) || !checkConvertible(oldNode)) return;
  for (const link of links) Object.assign(link, { origin: encode, slot: encode.findOutputSlot("LATENT") });
  const isFullDenoise = latentJobs.every((job) => resolveValue(job.sampler, "denoise") === 1);
  if (isEmpty) {
    setCustomSize(encode);
    encode.copyInputs(oldNode, SIZE_INPUTS);
  } else if (!isFullDenoise) {
    encode.values.output_size = "same_as_image";
    encode.connect("init_image", pixels);
  } else if (isSameSource(pixels, listImageLinks(encode)[0])) {
    encode.values.output_size = "same_as_image";
  } else {
    const sizeNode = WorkflowNode.create("GetImageSize", oldNode);
    sizeNode.connect("image", pixels);
    setCustomSize(encode, DEFAULT_RESOLUTION, DEFAULT_RESOLUTION);
    Object.keys(SIZE_INPUTS).forEach((name, slot) => encode.connect(name, sizeNode.getOutput(slot)));
  }
  oldNode.mergeInto(encode);
  if (pixels && isFullDenoise) removeKontextScale(encode, pixels.origin);
}

/** FluxKontextImageScale crops to a Flux resolution. Encode's "auto" selects the official size without cropping. */
function removeKontextScale(encode, scaleNode) {
  if (scaleNode.type !== "FluxKontextImageScale" || !scaleNode.isActive || !scaleNode.getInputLink("image")) return;
  if (
    encode.values.output_size !== "same_as_image" ||
    scaleNode.getOutputLinks().some(({ target }) => target !== encode)
  )
    return;
  if (!checkConvertible(scaleNode)) return;
  encode.values.output_size = "auto";
  scaleNode.redirectOutput(scaleNode.getInputLink("image"));
  scaleNode.mergeInto(encode);
}
