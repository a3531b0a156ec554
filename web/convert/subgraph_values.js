// Preserves a subgraph's widget values when one of its nodes is not installed.
//
// ComfyUI 0.30 lacks the Qwen-Image 2.1 nodes. The front end then creates no widgets for their exposed inputs, and
// assigns the serialized values to the remaining widgets by index. The conversion needs the file's original values.
import { app } from "../../../scripts/app.js";
import { isSameId, listSerializedNodes, walkNodes } from "../utils.js";
import { Workflow } from "./workflow.js";

const ORIGINAL_VALUES_PROPERTY = "plumbline_opened_with";
const QWEN21_NODE_TYPES = ["TextEncodeQwenImage21", "QwenImage21Cache"];

const hasMissingNodes = ({ nodes }) =>
  nodes?.some(({ type }) => QWEN21_NODE_TYPES.includes(type) && !LiteGraph.registered_node_types[type]);

app.registerExtension({
  name: "Plumbline.convert.opened",
  beforeConfigureGraph(json) {
    if (!json.definitions?.subgraphs?.some(hasMissingNodes)) return;
    const parsedNodes = new Workflow(json, {}).nodes; // subgraph widgets need no node definitions
    listSerializedNodes(json).forEach((node, index) => {
      const { subgraph, values } = parsedNodes[index];
      if (subgraph && hasMissingNodes(subgraph.json)) (node.properties ??= {})[ORIGINAL_VALUES_PROPERTY] ??= values;
    });
  },
});

/** Returns the active workflow as JSON, with `widgets_values_named` set on each subgraph node. */
export function serializeActiveWorkflow() {
  const json = JSON.parse(JSON.stringify(app.rootGraph.serialize()));
  const subgraphNodes = [...walkNodes(app.rootGraph)].map(({ node }) => node).filter((node) => node.isSubgraphNode());
  for (const node of listSerializedNodes(json)) {
    const liveNode = subgraphNodes.find(({ id, type }) => isSameId(id, node.id) && type === node.type);
    if (!liveNode) continue;
    const originalValues = node.properties?.[ORIGINAL_VALUES_PROPERTY] ?? {};
    const positionalValues = Object.values(originalValues);
    const names = liveNode.inputs.filter(({ widgetId }) => widgetId).map(({ name }) => name);
    const entries = names.map((name, index) => [name, node.widgets_values?.[index]]);
    node.widgets_values_named = {
      ...originalValues,
      ...Object.fromEntries(entries.filter(([, value], index) => value !== positionalValues[index])),
    };
    delete node.properties?.[ORIGINAL_VALUES_PROPERTY];
  }
  return json;
}
