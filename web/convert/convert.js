// Converts a serialized workflow to Plumbline nodes. It operates on JSON and needs no canvas.
import { isPlumblineType } from "../utils.js";
import { listSamplingHints } from "./sampling_hints.js";
import { convertControlNets } from "./controlnet.js";
import { removeRedundantNodes } from "./redundant_nodes.js";
import { positionLeftmost, positionNewNodes } from "./layout.js";
import { convertLoaders, convertLoras } from "./loaders.js";
import { attachesSamplingConfig, listFileNames, findPlumblineJobs } from "./models.js";
import { WorkflowNode } from "./node.js";
import { formatNote } from "./note.js";
import { convertPrompts } from "./prompts.js";
import { convertDecoders, convertSamplers, useModelScheduleIfShifted } from "./samplers.js";
import { fetchFileDescriptions, fetchObjectInfo } from "./server.js";
import { findUpstreamNodes, isRoutingNode, findSourceNode, findConsumers, deduplicate } from "./traversal.js";
import { Workflow } from "./workflow.js";

const CONVERSION_RULES = [
  convertLoras,
  convertControlNets,
  convertPrompts,
  convertSamplers,
  convertDecoders,
  removeRedundantNodes,
  useModelScheduleIfShifted,
];
export const NOTE_TITLE = "Converted to Plumbline";
const NO_MODEL_MESSAGE = "This workflow loads no model, so there is nothing to convert.";

/**
 * Converts the workflow `json`. `objectInfo` defaults to the server's node definitions.
 *
 * Returns `{ rejection }` if the workflow loads no supported model. Otherwise returns:
 * - `workflow`: the converted copy, or `json` itself if nothing changed.
 * - `changes`: one line for each change.
 * - `customTypes`: the types of the nodes that remain for a custom shift, sampler or scheduler.
 * - `unconvertedTypes`: the types of the other remaining nodes that affect the image.
 * - `unsupported`: one line for each node that remains because of an unsupported setting.
 */
export async function convertWorkflow(json, objectInfo) {
  const workflow = new Workflow(json, objectInfo ?? (await fetchObjectInfo()));
  workflow.fileDescriptions = await fetchFileDescriptions(listFileNames(workflow));
  const appControls = workflow.appControls.findResolvedEntries(workflow.root.nodes);
  const skipReasons = convertLoaders(workflow);
  if (!workflow.nodes.some(attachesSamplingConfig)) return { rejection: skipReasons.join(" ") || NO_MODEL_MESSAGE };
  for (const rule of CONVERSION_RULES) rule(workflow);

  const { changes, unsupported } = workflow.log;
  const jobs = findPlumblineJobs(workflow);
  const remainingNodes = jobs.flatMap(listRemainingNodes);
  const [customTypes, unconvertedTypes] = [true, false].map((isCustom) =>
    deduplicate(remainingNodes.filter((node) => hasCustomSetting(node) === isCustom).map(({ type }) => type)),
  );
  if (!changes.length) return { workflow: json, changes, customTypes, unconvertedTypes, unsupported };

  const removedInputs = deduplicate(workflow.removeUnusedInputs());
  const removedControls = workflow.appControls.removeOrphans(appControls, workflow.root.nodes);
  const variants = jobs.flatMap((job) => job.variants).filter(Boolean);
  const samplingHints = listSamplingHints(jobs);
  workflow.graphs.forEach(positionNewNodes);
  addNote(
    workflow.root,
    formatNote({
      changes,
      removedInputs,
      removedControls,
      customTypes,
      unconvertedTypes,
      unsupported,
      skipReasons,
      variants,
      samplingHints,
    }),
  );
  return { workflow: workflow.serialize(), changes, customTypes, unconvertedTypes, unsupported };
}

/** Returns the built-in and third-party nodes that affect the job's image. An empty latent only sets the size. */
function listRemainingNodes(job) {
  const paths = [
    findUpstreamNodes(job.model, "MODEL"),
    ...[job.positive, job.negative].map((link) => findUpstreamNodes(link, "CONDITIONING")),
  ];
  const latents = findUpstreamNodes(job.latent, "LATENT").filter(({ type }) => !/^Empty(SD3)?LatentImage$/.test(type));
  const nodes = [...paths.flat(), ...latents, job.guider, job.sampler, ...findConsumers(job.sampler, "LATENT")];
  return nodes.filter((node) => node.isActive && !isPlumblineType(node.type) && !isRoutingNode(node));
}

/** Returns whether `node` remains only because its settings differ from the built-in templates'. */
function hasCustomSetting(node) {
  if (node.type === "ModelSamplingAuraFlow") return true;
  if (node.type === "SamplerCustom") return findSourceNode(node.getInputLink("sigmas"))?.type === "PlumblineScheduler";
  return node.type === "KSampler";
}

function addNote(root, text) {
  const note = WorkflowNode.create("MarkdownNote", root.nodes[0], { text });
  Object.assign(note.json, { title: NOTE_TITLE, mode: 0 });
  positionLeftmost(note);
}
