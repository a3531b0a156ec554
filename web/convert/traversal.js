// Follows links through subgraphs, reroutes and the Set and Get nodes of KJNodes.

const WILDCARD_TYPES = ["*", "COMFY_MATCHTYPE_V3", "", undefined, null];
export const PRIMITIVE_TYPE = /^Primitive(Node|Int|Float|Boolean|String|StringMultiline)$/;

const isReroute = ({ type }) => /^(Reroute|SetNode$)/.test(type);
const findNodesWithSameKey = (node, type) =>
  node.graph.workflow
    .findNodesByType(type)
    .filter(({ json }) => json.widgets_values?.[0] === node.json.widgets_values?.[0]);
const getSubgraphInputName = ({ origin, slot }) => origin.graph.json.inputs[slot].name;

export const isSwitch = ({ type }) => /switch/i.test(type);
export const isRoutingNode = (node) => isSwitch(node) || isReroute(node);
export const deduplicate = (items) => [...new Set(items)];
export const getUniqueItem = (items) => (deduplicate(items).length === 1 ? items[0] : undefined);

/** Resolves `link` to links from executable nodes: one for each subgraph instance, or none if it is unconnected. */
export function resolveSources(link) {
  if (!link) return [];
  const { origin, slot } = link;
  if (origin === origin.graph.inputBoundary)
    return origin.graph.instances.flatMap((node) => resolveSources(node.getInputLink(getSubgraphInputName(link))));
  if (origin.subgraph) {
    const { outputBoundary } = origin.subgraph;
    return resolveSources(outputBoundary.inputLinks.find(({ socket }) => socket === outputBoundary.json.inputs[slot]));
  }
  if (origin.type === "GetNode")
    return findNodesWithSameKey(origin, "SetNode").flatMap((node) => resolveSources(node.inputLinks[0]));
  return isReroute(origin) ? resolveSources(origin.inputLinks[0]) : [link];
}

/** Resolves the output `slot` of `node`, or all its outputs, to links into executable nodes. */
export function resolveTargets(node, slot) {
  return node.getOutputLinks(slot).flatMap((link) => {
    const { target, socket } = link;
    const { outputBoundary, instances } = target.graph;
    if (target === outputBoundary)
      return instances.flatMap((instance) => resolveTargets(instance, outputBoundary.json.inputs.indexOf(socket)));
    if (target.subgraph) {
      return resolveTargets(
        target.subgraph.inputBoundary,
        target.subgraph.json.inputs.findIndex(({ name }) => name === socket.name),
      );
    }
    const getters = target.type === "SetNode" ? findNodesWithSameKey(target, "GetNode") : [];
    return isReroute(target) ? [target, ...getters].flatMap((nextNode) => resolveTargets(nextNode)) : [link];
  });
}

export const findSourceNode = (link) => getUniqueItem(resolveSources(link).map(({ origin }) => origin));
export const isSameSource = (a, b) => a?.origin === b?.origin && a?.slot === b?.slot;

const matchesType = (link, type) => !type || link.type === type || WILDCARD_TYPES.includes(link.type);

/**
 * Returns the input links that a link's origin passes through. For a positive and negative pair, only the matching one.
 */
function listPassThroughLinks({ origin, slot }, type) {
  const conditioningLinks = ["positive", "negative"].map((name) => origin.getInputLink(name));
  return type === "CONDITIONING" && conditioningLinks.every(Boolean)
    ? [conditioningLinks[slot]]
    : origin.inputLinks.filter((link) => matchesType(link, type));
}

/**
 * Returns the nodes that produce or modify the `type` value on `link`, nearest first. Without `type`, returns all its
 * dependencies. The search does not continue past a node for which `shouldStop` is true.
 */
export function findUpstreamNodes(link, type, shouldStop = () => false) {
  const links = new Set(resolveSources(link));
  for (const currentLink of links) {
    if (!shouldStop(currentLink.origin))
      listPassThroughLinks(currentLink, type)
        .flatMap(resolveSources)
        .forEach((sourceLink) => links.add(sourceLink));
  }
  return deduplicate([...links].map(({ origin }) => origin));
}

/** Returns the upstream nodes at which the `type` value on `link` originates. */
export function findProducers(link, type, shouldStop = () => false) {
  const isProducer = (node) =>
    shouldStop(node) || !node.inputLinks.some((input) => matchesType(input, type) && resolveSources(input).length);
  return findUpstreamNodes(link, type, shouldStop).filter((node) => isProducer(node) && !isSwitch(node));
}

/** Returns the final consumers of the `type` output of `node`, skipping pass-through nodes. */
export function findConsumers(node, type) {
  const isPassThrough = ({ json }) => json.outputs?.some((output) => matchesType(output, type));
  const visitedNodes = new Set([node]);
  for (const currentNode of visitedNodes) {
    if (isPassThrough(currentNode))
      resolveTargets(currentNode).forEach((link) => matchesType(link, type) && visitedNodes.add(link.target));
  }
  return [...visitedNodes].filter((currentNode) => !isPassThrough(currentNode));
}

/** Returns every possible value of the widget `name`. A value that is computed at run time is undefined. */
export function resolveValues(node, name) {
  const link = node.getInputLink(name);
  if (!link) return [node.getSavedValue(name)];
  if (link.origin === node.graph.inputBoundary)
    return node.graph.instances.flatMap((instance) => resolveValues(instance, getSubgraphInputName(link)));
  return resolveSources(link).flatMap(({ origin }) => {
    if (origin.type === "ComfySwitchNode")
      return ["on_false", "on_true"].flatMap((branch) => resolveValues(origin, branch));
    if (!PRIMITIVE_TYPE.test(origin.type)) return [undefined];
    return origin.getInputLink("value") ? resolveValues(origin, "value") : [origin.json.widgets_values?.[0]];
  });
}

/** Returns the value of the widget `name`, or undefined unless it has exactly one static value. */
export const resolveValue = (node, name) => getUniqueItem(resolveValues(node, name));
