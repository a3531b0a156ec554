// The widgets that a workflow shows in app mode, which are saved in extra.linearData.inputs.
import { isSameId } from "../utils.js";

const WIDGET_ID = /^[0-9a-f-]{36}:([^:]+):([^:]+)$/i; // workflow id, node id, widget name

export class AppControls {
  /**
   * A widget id contains its workflow's id, so in a copy it would address the original's widget. Each entry is
   * rewritten as [node id, widget name], which the front end resolves in whichever workflow it loads.
   */
  constructor(savedWorkflow) {
    this.entries = savedWorkflow.extra?.linearData?.inputs ?? [];
    for (const entry of this.entries) {
      const [nodeId, name] = WIDGET_ID.exec(entry[0])?.slice(1).map(decodeURIComponent) ?? [];
      if (nodeId) entry.splice(0, 2, /^\d+$/.test(nodeId) ? Number(nodeId) : nodeId, name);
    }
  }

  /** Redirects the controls of a widget that moves to another node. */
  moveWidget(sourceNode, sourceName, targetNode, targetName) {
    for (const entry of this.entries) {
      if (isSameId(entry[0], sourceNode.json.id) && entry[1] === sourceName) {
        entry.splice(0, 2, targetNode.json.id, targetName);
      }
    }
  }

  /** Returns the entries that address a widget of one of `nodes`. */
  findResolvedEntries(nodes) {
    return this.entries.filter(([id, name]) =>
      nodes.some((node) => isSameId(node.json.id, id) && node.hasWidget(name)),
    );
  }

  /** Removes those of `entries` that no longer address a widget of `nodes`, and returns their widget names. */
  removeOrphans(entries, nodes) {
    const resolvedEntries = this.findResolvedEntries(nodes);
    const orphans = entries.filter((entry) => !resolvedEntries.includes(entry));
    for (const entry of orphans) this.entries.splice(this.entries.indexOf(entry), 1);
    return orphans.map(([, name]) => name);
  }
}
