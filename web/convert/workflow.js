// An editable model of a serialized workflow.
import { isSameId } from "../utils.js";
import { AppControls } from "./app_controls.js";
import { ConversionLog } from "./note.js";
import { WorkflowNode } from "./node.js";

// array order in the root graph
const LINK_FIELDS = ["id", "origin_id", "origin_slot", "target_id", "target_slot", "type"];
const getMaxId = (listIds) => Math.max(0, ...listIds.map(Number).filter(Number.isFinite));

/**
 * The root graph or a subgraph definition. `inputBoundary` and `outputBoundary` are virtual nodes for a subgraph's
 * inputs and outputs.
 */
class WorkflowGraph {
  constructor(workflow, json) {
    Object.assign(this, { workflow, json });
    this.nodes = (json.nodes ?? []).map((node) => new WorkflowNode(this, node));
    this.inputBoundary = new WorkflowNode(this, { id: json.inputNode?.id });
    this.outputBoundary = new WorkflowNode(this, { id: json.outputNode?.id, inputs: json.outputs });
    this.links = (json.links ?? []).filter(Boolean).flatMap((link) => this.#parseLink(link));
    this.usedInputs = new Set(this.inputBoundary.getOutputLinks().map((link) => json.inputs[link.slot]));
  }

  /** Returns the parsed link, or [] for a dangling link, which serialized workflows often contain. */
  #parseLink(json) {
    const link = Array.isArray(json) ? Object.fromEntries(LINK_FIELDS.map((key, index) => [key, json[index]])) : json;
    const findNode = (id) =>
      [...this.nodes, this.inputBoundary, this.outputBoundary].find((node) => isSameId(node.json.id, id));
    const [origin, target] = [findNode(link.origin_id), findNode(link.target_id)];
    const sockets = target?.json.inputs;
    const socket =
      target === this.outputBoundary ? sockets[link.target_slot] : sockets?.find((input) => input.link === link.id);
    const { parentId } = this.json.extra?.linkExtensions?.find(({ id }) => id === link.id) ?? link;
    return origin && socket
      ? { id: link.id, type: link.type, origin, slot: link.origin_slot, target, socket, parentId }
      : [];
  }

  /** The nodes that instantiate this subgraph. */
  get instances() {
    return this.workflow.nodes.filter((node) => node.subgraph === this);
  }

  /** The names of the subgraph's inputs that show as widgets, in the order of their saved values. */
  get widgetNames() {
    const isWidget = ({ target, socket }) => socket.widget || target.subgraph?.widgetNames.includes(socket.name);
    return this.json.inputs
      .filter((_, slot) => this.inputBoundary.getOutputLinks(slot).some(isWidget))
      .map(({ name }) => name);
  }

  unlink(link) {
    this.links = this.links.filter((other) => other !== link);
  }

  /** Removes the subgraph inputs whose consumers were all removed, and returns their labels. */
  removeUnusedInputs() {
    const { inputs } = this.json;
    const unusedInputs = inputs.filter(
      (input, slot) => this.usedInputs.has(input) && !this.inputBoundary.getOutputLinks(slot).length,
    );
    for (const input of unusedInputs) {
      const slot = inputs.indexOf(input);
      inputs.splice(slot, 1);
      for (const link of this.inputBoundary.getOutputLinks()) if (link.slot > slot) link.slot--;
      for (const node of this.instances) {
        node.graph.unlink(node.getInputLink(input.name));
        node.json.inputs = node.json.inputs?.filter(({ name }) => name !== input.name);
      }
    }
    return unusedInputs.map((input) => input.label ?? input.name);
  }

  serialize() {
    const { json } = this;
    const isRoot = this === this.workflow.root;
    json.nodes = this.nodes.map((node) => node.serialize());
    json.links = this.links.map(({ id, origin, slot, target, socket, type, parentId }) => {
      const fields = [id, origin.json.id, slot, target.json.id, target.json.inputs.indexOf(socket), type];
      const namedFields = Object.fromEntries(LINK_FIELDS.map((key, index) => [key, fields[index]]));
      return isRoot && json.version < 1 ? fields : { ...namedFields, ...(parentId && { parentId }) };
    });
    const listIds = (links) => links.map((link) => link.id);
    json.inputs?.forEach((input, slot) => (input.linkIds = listIds(this.inputBoundary.getOutputLinks(slot))));
    json.outputs?.forEach((output) => (output.linkIds = listIds(this.links.filter((link) => link.socket === output))));
    this.#serializeReroutes();
  }

  #serializeReroutes() {
    const { json } = this;
    const reroutes = json.reroutes ?? json.extra?.reroutes ?? [];
    const reroutedLinks = this.links.filter((link) => link.parentId);
    for (const reroute of reroutes) reroute.linkIds = [];
    for (const link of reroutedLinks) {
      const rerouteIds = new Set([link.parentId]);
      for (const id of rerouteIds) {
        const reroute = reroutes.find((other) => other.id === id);
        reroute?.linkIds.push(link.id);
        if (reroute?.parentId) rerouteIds.add(reroute.parentId);
      }
    }
    if (json.extra?.linkExtensions)
      json.extra.linkExtensions = reroutedLinks.map(({ id, parentId }) => ({ id, parentId }));
  }
}

export class Workflow {
  log = new ConversionLog();

  /** The server's description of each file that a loader names. */
  fileDescriptions = new Map();

  /** Operates on a deep copy of `json`. `objectInfo` contains the node definitions. */
  constructor(json, objectInfo) {
    this.json = JSON.parse(JSON.stringify(json));
    this.objectInfo = objectInfo;
    this.appControls = new AppControls(this.json);
    this.root = new WorkflowGraph(this, this.json);
    this.subgraphs = new Map(
      (this.json.definitions?.subgraphs ?? []).map((definition) => [
        definition.id,
        new WorkflowGraph(this, definition),
      ]),
    );
    const links = this.graphs.flatMap((graph) => graph.links);
    this.lastNodeId = getMaxId([this.json.last_node_id, ...this.nodes.map((node) => node.json.id)]);
    this.lastLinkId = getMaxId([this.json.last_link_id, ...links.map((link) => link.id)]);
    for (const node of this.nodes.filter((node) => node.subgraph)) {
      const positionalEntries = node.subgraph.widgetNames.map((name, index) => [
        name,
        node.json.widgets_values?.[index],
      ]);
      node.values = node.json.widgets_values_named ?? Object.fromEntries(positionalEntries);
    }
  }

  get graphs() {
    return [this.root, ...this.subgraphs.values()];
  }

  get nodes() {
    return this.graphs.flatMap((graph) => graph.nodes);
  }

  findNodesByType(...types) {
    return this.nodes.filter((node) => types.includes(node.type));
  }

  allocateNodeId = () => ++this.lastNodeId;
  allocateLinkId = () => ++this.lastLinkId;

  /** Repeats until nothing changes, because removing an inner subgraph's input can leave an outer one unused. */
  removeUnusedInputs() {
    const labels = [...this.subgraphs.values()].flatMap((graph) => graph.removeUnusedInputs());
    return labels.length ? [...labels, ...this.removeUnusedInputs()] : [];
  }

  serialize() {
    for (const node of this.nodes.filter((node) => node.subgraph)) {
      const entries = node.subgraph.widgetNames.map((name) => [name, node.getSavedValue(name)]);
      node.json.widgets_values = entries.map(([, value]) => value);
      node.json.widgets_values_named = Object.fromEntries(entries);
    }
    for (const graph of this.graphs) {
      graph.serialize();
      if (graph.json.state)
        Object.assign(graph.json.state, { lastNodeId: this.lastNodeId, lastLinkId: this.lastLinkId });
    }
    return Object.assign(this.json, { last_node_id: this.lastNodeId, last_link_id: this.lastLinkId });
  }
}
