// Finds the widgets at which a user can set a converted workflow's steps and CFG.
import { isPlumblineType } from "../utils.js";
import { PRIMITIVE_TYPE, findSourceNode, resolveSources, deduplicate } from "./traversal.js";

/** Returns a description of each editable widget that supplies the input `name` of `node`. */
function locateWidgets(node, name) {
  const link = node.getInputLink(name);
  const { graph } = node;
  const context = graph === graph.workflow.root ? "" : ` inside the subgraph ${graph.json.name}`;
  if (!link) {
    const inputs = [...(node.json.inputs ?? []), ...(node.subgraph?.json.inputs ?? [])];
    const label = inputs.find((input) => input.name === name && input.label)?.label ?? name;
    const value = node.getSavedValue(name) ?? node.json.widgets_values?.[0];
    return [`"${label}" on "${node.title}"${context} (now ${value})`];
  }
  if (link.origin === graph.inputBoundary) {
    return graph.instances.flatMap((instance) => locateWidgets(instance, graph.json.inputs[link.slot].name));
  }
  return resolveSources(link).flatMap(({ origin }) => {
    if (origin.type === "ComfySwitchNode")
      return ["on_false", "on_true"].flatMap((branch) => locateWidgets(origin, branch));
    return PRIMITIVE_TYPE.test(origin.type) ? locateWidgets(origin, "value") : [`the output of "${origin.title}"`];
  });
}

function describeSetting(label, node, inputNames) {
  const name = inputNames.find((name) => node && (name in node.values || node.getInputLink(name)));
  if (!name) return node ? [`"${node.title}" determines the ${label}.`] : [];
  const value = isPlumblineType(node.type) ? "0, which also follows a distillation LoRA" : "the model's value";
  return [`For the official ${label}, set ${deduplicate(locateWidgets(node, name)).join(" or ")} to ${value}.`];
}

/** Returns the note's lines that name the widgets for the steps and CFG of each of `jobs`. */
export function listSamplingHints(jobs) {
  const lines = jobs.flatMap(({ sampler, guider }) => [
    ...describeSetting("steps", findSourceNode(sampler.getInputLink("sigmas")) ?? sampler, ["steps"]),
    ...describeSetting("CFG", guider, ["true_cfg_scale", "cfg"]),
  ]);
  return deduplicate(lines);
}
