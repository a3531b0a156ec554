// Displays the active workflow's messages on its nodes.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { walkNodes } from "./utils.js";
import { updatePanel } from "./message_panel.js";
import { MessageStore } from "./message_store.js";

const WARNING_PREFIX = "Warning: "; // must match utils/messages.py

/** Returns the panel rows of a node. A subgraph node gets only the warnings and errors of its inner nodes. */
function buildRows(messages, { node, id, isActive }, location = "") {
  if (!isActive) return [];
  if (node.isSubgraphNode?.()) {
    const innerInstances = [...walkNodes(node.subgraph, `${id}:`)].filter(
      (instance) => !instance.node.isSubgraphNode?.(),
    );
    return innerInstances
      .flatMap((instance) => buildRows(messages, instance, ` in ${instance.node.title}`))
      .filter(({ kind }) => kind);
  }
  const lines = messages.getLines(id, node.comfyClass);
  const rows = (lines.some(Boolean) ? lines : []).map((text) =>
    text.startsWith(WARNING_PREFIX)
      ? { kind: "warning", text: `Warning${location}: ${text.slice(WARNING_PREFIX.length)}` }
      : { text },
  );
  const error = messages.getError(id, node.comfyClass);
  return error ? [...rows, { kind: "error", text: `Error${location}: ${error}` }] : rows;
}

function updatePanels(messages) {
  // All instances of a subgraph share the same node objects.
  for (const [node, instances] of Map.groupBy(walkNodes(app.rootGraph), ({ node }) => node)) {
    const distinctRows = new Map(
      instances.map((instance) => buildRows(messages, instance)).map((rows) => [JSON.stringify(rows), rows]),
    );
    updatePanel(node, [...distinctRows.values()].flat());
  }
}

app.registerExtension({
  name: "Plumbline.notices",
  setup() {
    let pendingLoadCount = 0; // during a load, the graph may not belong to the active workflow
    const refreshPanels = () => {
      const workflow = app.extensionManager.workflow.activeWorkflow;
      if (workflow && !pendingLoadCount) updatePanels(store.getMessages(workflow));
    };
    const store = new MessageStore(refreshPanels);
    api.addEventListener("graphChanged", refreshPanels);
    this.afterLoadGraph = refreshPanels; // a tab switch, in front ends that cache each tab's nodes

    // An undo recreates every node, and so does a tab switch in front end 1.47.
    const loadGraphData = app.loadGraphData;
    app.loadGraphData = async function (...args) {
      pendingLoadCount++;
      try {
        return await loadGraphData.apply(this, args);
      } finally {
        pendingLoadCount--;
        refreshPanels();
      }
    };
  },
});
