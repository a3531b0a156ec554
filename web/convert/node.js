// A node of a serialized workflow, with access to its widgets and links by name.
import { getInputGroup } from "../utils.js";
import { NodeDefinition } from "./definitions.js";
import { NODE_SIZES } from "./layout.js";

const ACTIVE_MODE = 0;

export class WorkflowNode {
  /** `json` is the serialized node. Fields that no rule modifies are serialized unchanged. */
  constructor(graph, json) {
    Object.assign(this, { graph, json, type: json.type ?? "", mode: json.mode ?? ACTIVE_MODE });
    this.definition = new NodeDefinition(graph.workflow.objectInfo, this.type);
    this.widgets = this.#readWidgets();
    this.values = Object.fromEntries(this.widgets.map(({ name, value }) => [name, value]));
  }

  /**
   * Values beyond an installed node's definition are ignored, as the server does. For a node that is not installed,
   * they become widgets without a default.
   */
  #readWidgets() {
    const values = this.json.widgets_values ?? [];
    const widgets = this.definition.listWidgets((name, index) => values[Array.isArray(values) ? index : name]);
    if (this.definition.isInstalled || !Array.isArray(values)) return widgets;
    const names = Object.keys(this.json.widgets_values_named ?? {});
    const savedWidgets = values.map((value, index) => ({ name: names[index] ?? `widget ${index + 1}`, value }));
    return [...widgets, ...savedWidgets.slice(widgets.length)];
  }

  /** Adds a node of `type` with the graph, position and mode of `anchorNode`. */
  static create(type, anchorNode, values = {}) {
    const node = new WorkflowNode(anchorNode.graph, {
      id: anchorNode.graph.workflow.allocateNodeId(),
      type,
      pos: [anchorNode.json.pos[0], anchorNode.json.pos[1]],
      size: [...NODE_SIZES[type]],
      flags: {},
      order: anchorNode.json.order ?? 0,
      mode: anchorNode.mode,
      properties: { "Node name for S&R": type },
    });
    node.json.inputs = node.definition.sockets.map((socket) => ({ ...socket, link: null }));
    node.json.outputs = node.definition.outputs.map((output) => ({ ...output, links: [] }));
    anchorNode.graph.nodes.push(node);
    return Object.assign(node, { isNew: true, values: { ...node.values, ...values } });
  }

  /** Adds a node of `type` that takes over the id, title, colors and output links of `oldNode`. */
  static replace(oldNode, type, values) {
    const node = WorkflowNode.create(type, oldNode, values);
    for (const key of ["id", "title", "color", "bgcolor"]) if (key in oldNode.json) node.json[key] = oldNode.json[key];
    for (const link of oldNode.getOutputLinks()) link.origin = node;
    oldNode.graph.workflow.log.addReplacement(oldNode, node);
    node.copyModelLinks(oldNode);
    return node;
  }

  get isActive() {
    return this.mode === ACTIVE_MODE;
  }

  get title() {
    return this.json.title ?? this.subgraph?.json.name ?? this.definition.displayName;
  }

  get subgraph() {
    return this.graph.workflow.subgraphs.get(this.type);
  }

  get inputLinks() {
    return this.graph.links.filter((link) => link.target === this);
  }

  getOutputLinks(slot) {
    return this.graph.links.filter((link) => link.origin === this && (slot === undefined || link.slot === slot));
  }

  getInputLink(name) {
    return this.inputLinks.find((link) => link.socket.name === name);
  }

  hasWidget(name) {
    return this.subgraph ? this.subgraph.widgetNames.includes(name) : name in this.values;
  }

  /** Returns the serialized value of a widget. Older files store a subgraph widget's value only on the inner node. */
  getSavedValue(name) {
    const { subgraph } = this;
    const [link] =
      subgraph?.inputBoundary.getOutputLinks(subgraph.json.inputs.findIndex((input) => input.name === name)) ?? [];
    return this.values[name] ?? link?.target.getSavedValue(link.socket.name);
  }

  findOutputSlot(name) {
    return this.json.outputs.findIndex((output) => output.name === name);
  }

  getNamedOutput(name) {
    return this.getOutput(this.findOutputSlot(name));
  }

  getOutput(slot = 0) {
    return { origin: this, slot, type: this.json.outputs[slot].type };
  }

  /**
   * Links the input `name` to `source`, an output or a link whose origin is reused. Unlinks it if `source` is
   * undefined.
   */
  connect(name, source) {
    this.graph.unlink(this.getInputLink(name));
    if (!source) return;
    const { origin, slot, type, parentId } = source;
    const socket = this.json.inputs.find((input) => input.name === name) ?? this.#addSocket(name, type);
    this.graph.links.push({
      id: this.graph.workflow.allocateLinkId(),
      origin,
      slot,
      type,
      parentId,
      target: this,
      socket,
    });
  }

  /** Copies widget values and links from `sourceNode`. `inputNames` maps this node's input names to the source's. */
  copyInputs(sourceNode, inputNames) {
    for (const [name, sourceName] of Object.entries(inputNames)) {
      if (name in this.values) this.values[name] = sourceNode.values[sourceName] ?? this.values[name];
      this.connect(name, sourceNode.getInputLink(sourceName));
      this.graph.workflow.appControls.moveWidget(sourceNode, sourceName, this, name);
    }
  }

  /** Copies the model download URLs in `properties.models` from `sourceNode`. */
  copyModelLinks(sourceNode) {
    const models = [...(this.json.properties.models ?? []), ...(sourceNode.json.properties?.models ?? [])];
    if (models.length) this.json.properties.models = models;
  }

  /** Moves the links of output `slot` to `source`. */
  redirectOutput(source, slot = 0) {
    for (const link of this.getOutputLinks(slot)) Object.assign(link, { origin: source.origin, slot: source.slot });
  }

  /** Removes the node, and links the source of its input `name` to its consumers. */
  removeAndReconnect(name) {
    this.redirectOutput(this.getInputLink(name));
    this.remove();
  }

  remove() {
    [...this.inputLinks, ...this.getOutputLinks()].forEach((link) => this.graph.unlink(link));
    this.graph.nodes = this.graph.nodes.filter((node) => node !== this);
  }

  /** Removes the node if it has no output links, and logs `replacement` as its replacement. */
  mergeInto(replacement) {
    if (this.getOutputLinks().length) return;
    this.graph.workflow.log.addReplacement(this, replacement);
    replacement.copyModelLinks(this);
    this.remove();
  }

  #addSocket(name, type) {
    const { inputs } = this.json;
    const socket = { name, type, link: null, ...(name in this.values && { widget: { name } }) };
    const siblingIndex = inputs.findLastIndex((input) => getInputGroup(input.name) === getInputGroup(name));
    inputs.splice(siblingIndex < 0 ? inputs.length : siblingIndex + 1, 0, socket);
    return socket;
  }

  serialize() {
    const { json } = this;
    for (const input of json.inputs ?? [])
      input.link = this.inputLinks.find((link) => link.socket === input)?.id ?? null;
    json.outputs?.forEach((output, slot) => {
      const ids = this.getOutputLinks(slot).map((link) => link.id);
      if (ids.length || output.links) output.links = ids;
    });
    if (this.isNew)
      json.widgets_values = this.definition.listWidgets((name) => this.values[name]).map(({ value }) => value);
    return json;
  }
}
