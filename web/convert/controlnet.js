// Replaces the built-in nodes for an InstantX or Fun ControlNet with PlumblineControl. Nodes with a linked mask are not
// converted, because their mask has different semantics.
import { isPlumblineModel, findPlumblineJobs } from "./models.js";
import { WorkflowNode } from "./node.js";
import { checkConvertible } from "./supported_inputs.js";
import { getUniqueItem, resolveTargets, resolveValue } from "./traversal.js";

const SUPPORTED_CONTROLNET_FILE = /^(?!.*inpaint).*(instantx.*union|fun.?controlnet)/i;
const COMMON_INPUTS = Object.fromEntries(
  ["vae", "image", "strength", "start_percent", "end_percent"].map((name) => [name, name]),
);

export function convertControlNets(workflow) {
  for (const oldNode of workflow.findNodesByType("QwenImageDiffsynthControlnet", "ZImageFunControlnet")) {
    const loader = oldNode.getInputLink("model_patch")?.origin;
    if (loader?.type !== "ModelPatchLoader" || !SUPPORTED_CONTROLNET_FILE.test(resolveValue(loader, "name"))) continue;
    if (
      oldNode.getInputLink("mask") ||
      oldNode.getInputLink("inpaint_image") ||
      !isPlumblineModel(oldNode.getInputLink("model"))
    )
      continue;
    if (!checkConvertible(oldNode, loader)) continue;
    const control = WorkflowNode.replace(oldNode, "PlumblineControl");
    control.copyInputs(oldNode, { ...COMMON_INPUTS, model: "model" });
    control.copyInputs(loader, { control_name: "name" });
    oldNode.remove();
    loader.mergeInto(control);
  }
  for (const oldNode of workflow.findNodesByType("ControlNetApplyAdvanced")) convertApplyAdvanced(oldNode);
}

/** Moves the ControlNet from the conditioning path, where the built-in node applies it, to the model path. */
function convertApplyAdvanced(oldNode) {
  const loader = oldNode.getInputLink("control_net")?.origin;
  if (loader?.type !== "ControlNetLoader" || !SUPPORTED_CONTROLNET_FILE.test(resolveValue(loader, "control_net_name")))
    return;
  const guider = getUniqueItem(resolveTargets(oldNode).map(({ target }) => target));
  const job = findPlumblineJobs(oldNode.graph.workflow).find((job) => job.guider === guider);
  const conditioningLinks = ["positive", "negative"].map((name) => oldNode.getInputLink(name));
  if (guider?.graph !== oldNode.graph || !job || !conditioningLinks.every(Boolean) || !oldNode.getInputLink("vae"))
    return;
  if (!checkConvertible(oldNode, loader)) return;
  conditioningLinks.forEach((link, slot) => oldNode.redirectOutput(link, slot));
  const control = WorkflowNode.replace(oldNode, "PlumblineControl");
  control.copyInputs(oldNode, COMMON_INPUTS);
  control.copyInputs(loader, { control_name: "control_net_name" });
  control.connect("model", job.model);
  guider.connect("model", control.getOutput());
  oldNode.remove();
  loader.mergeInto(control);
}
