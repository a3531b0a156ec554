// Helpers shared by the front-end extensions.
import { app } from "../../scripts/app.js";

export const isPlumblineType = (type) => Boolean(type?.startsWith("Plumbline"));
export const isPlumblineNode = (node) => isPlumblineType(node.comfyClass);
export const isSameId = (a, b) => String(a) === String(b);
export const findWidget = (node, name) => node.widgets?.find((widget) => widget.name === name);

/** Returns the group of a dynamic input, which is named "group.member", such as "images.image2". */
export const getInputGroup = (inputName) => inputName.split(".")[0];

/** Returns the nodes of a serialized workflow: those of the root graph, then those of each subgraph definition. */
export const listSerializedNodes = (workflow) =>
  [workflow, ...(workflow.definitions?.subgraphs ?? [])].flatMap((graph) => graph.nodes ?? []);

/** Calls `callback` with the JSON of `node` each time that it is serialized. */
export function addSerializeHook(node, callback) {
  const onSerialize = node.onSerialize;
  node.onSerialize = function (json) {
    onSerialize?.call(this, json);
    callback(json);
  };
}

/** Calls `onNodeCreated` with each new Plumbline node, before its serialized state is restored. */
export function extendPlumblineNodes(name, onNodeCreated) {
  app.registerExtension({
    name: `Plumbline.${name}`,
    nodeCreated(node) {
      if (isPlumblineNode(node)) onNodeCreated(node);
    },
  });
}

/**
 * Yields `{ node, id, isActive }` for each node, recursing into subgraphs. `id` is the execution id. `isActive` is
 * false if the node or an enclosing subgraph is muted or bypassed.
 */
export function* walkNodes(graph, prefix = "", isParentActive = true) {
  for (const node of graph.nodes) {
    const id = prefix + node.id;
    const isActive = isParentActive && node.mode === LiteGraph.ALWAYS;
    yield { node, id, isActive };
    if (node.isSubgraphNode?.()) yield* walkNodes(node.subgraph, `${id}:`, isActive);
  }
}
