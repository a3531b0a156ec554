// Removes the built-in templates' nodes whose effect Plumbline already applies.
import { isPlumblineType } from "../utils.js";
import { isPlumblineModel, findPlumblineJobs } from "./models.js";
import { checkConvertible } from "./supported_inputs.js";
import { findUpstreamNodes, findSourceNode, findConsumers, resolveValue } from "./traversal.js";

const isCloseToAny = (value, ...candidates) => candidates.some((candidate) => Math.abs(value - candidate) < 1e-6);
const allConsumersMatch = (node, predicate) => {
  const consumers = findConsumers(node, "MODEL");
  return isPlumblineModel(node.getInputLink("model")) && consumers.length > 0 && consumers.every(predicate);
};
const findDownstreamJobs = (node, getLinks, type) =>
  findPlumblineJobs(node.graph.workflow).filter((job) =>
    getLinks(job).some((link) => findUpstreamNodes(link, type).includes(node)),
  );

const usesOfficialSchedule = (node) =>
  (isPlumblineType(node.type) && node.values.schedule !== "model") ||
  findSourceNode(node.getInputLink("sigmas"))?.type === "PlumblineScheduler";
const usesTrueCfg = (node) =>
  isPlumblineType(node.type) ||
  findUpstreamNodes(node.getInputLink("model"), "MODEL").some(({ type }) => type === "PlumblineTrueCFG");

/** By node type: the pass-through input, the condition for removal, and the reason shown in the note. */
const REMOVAL_RULES = {
  ModelSamplingAuraFlow: {
    inputName: "model",
    isRedundant(node) {
      const models = findDownstreamJobs(node, (job) => [job.model], "MODEL").flatMap((job) => job.models);
      const isTemplateShift = (model) => isCloseToAny(resolveValue(node, "shift"), ...model.template_shifts);
      return models.length > 0 && models.every(isTemplateShift) && allConsumersMatch(node, usesOfficialSchedule);
    },
    reason: "the schedule is now the official one, or that of a distillation LoRA",
  },
  CFGNorm: {
    inputName: "model",
    isRedundant: (node) => allConsumersMatch(node, usesTrueCfg),
    reason: "the CFG rule is now the official one",
  },
  QwenImage21Cache: {
    inputName: "model",
    isRedundant: (node) => isPlumblineModel(node.getInputLink("model")),
    reason: "Plumbline has its own KV cache",
  },
  FluxKontextMultiReferenceLatentMethod: {
    inputName: "conditioning",
    isRedundant(node) {
      const jobs = findDownstreamJobs(node, (job) => [job.positive, job.negative], "CONDITIONING");
      const variants = jobs.flatMap((job) => job.variants);
      const method = resolveValue(node, "reference_latents_method");
      return (
        method === "index_timestep_zero" &&
        variants.length > 0 &&
        variants.every((variant) => variant?.reference_method === method)
      );
    },
    reason: "Edit-2511 uses that reference method by default",
  },
};

export function removeRedundantNodes(workflow) {
  for (const node of workflow.findNodesByType(...Object.keys(REMOVAL_RULES))) {
    const { inputName, isRedundant, reason } = REMOVAL_RULES[node.type];
    if (!node.getInputLink(inputName) || !isRedundant(node) || !checkConvertible(node)) continue;
    node.removeAndReconnect(inputName);
    workflow.log.addRemoval(node, reason);
  }
}
