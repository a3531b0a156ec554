// Load Folder's button, which queues one prompt for each photo that has no output file yet.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { extendPlumblineNodes, findWidget } from "./utils.js";

const BUTTON_LABEL = "Queue the rest";

const showToast = (severity, detail) =>
  app.extensionManager.toast.add({ severity, summary: BUTTON_LABEL, detail, life: 8000 });

/**
 * Returns the query of /plumbline/rest: the input directory of `node`, and the output directory of the Save Photo
 * linked to its `source`. Both are read from the API prompt, in which subgraphs are flattened.
 */
async function getDirectories(node) {
  const { output } = await app.graphToPrompt();
  const isThisNode = (id) => output[id]?.class_type === node.comfyClass && id.split(":").at(-1) === String(node.id);
  const saveNode = Object.values(output).find(
    ({ class_type, inputs }) => class_type === "PlumblineSavePhoto" && isThisNode(inputs.source?.[0]),
  );
  if (!saveNode)
    throw new Error(
      "No Save Photo is linked to this node's source output. Link one, so that finished photos can be skipped.",
    );
  const { folder, index } = output[saveNode.inputs.source[0]].inputs;
  if ([folder, index, saveNode.inputs.folder].some(Array.isArray)) {
    throw new Error(
      "folder or index is linked, and the button cannot read linked values. Enter them on Load Folder and Save Photo.",
    );
  }
  return { folder, results: saveNode.inputs.folder.trim() || "." };
}

async function queuePendingPhotos(node) {
  const directories = await getDirectories(node);
  const response = await api.fetchApi(`/plumbline/rest?${new URLSearchParams(directories)}`);
  if (!response.ok) throw new Error(await response.text());
  const { rest: pendingIndices, total: photoCount } = await response.json();

  const [indexWidget, skipWidget] = ["index", "skip_done_in"].map((name) => findWidget(node, name));
  const [originalIndex, workflow] = [indexWidget.value, app.extensionManager.workflow.activeWorkflow];
  let queuedCount = 0;
  skipWidget.serializeValue = () => directories.results; // only in these prompts, so Run can repeat a photo
  try {
    for (indexWidget.value of pendingIndices) {
      // A tab switch or an undo replaces the graph's nodes. A rejected prompt displays its own error.
      const isOnCanvas = node.graph?.getNodeById(node.id) === node;
      if (!isOnCanvas || app.extensionManager.workflow.activeWorkflow !== workflow) break;
      if ((await app.queuePrompt(0, 1)) === false) break;
      queuedCount++;
    }
  } finally {
    delete skipWidget.serializeValue;
    indexWidget.value = originalIndex;
  }
  if (queuedCount < pendingIndices.length)
    showToast(
      "warn",
      `Stopped after ${queuedCount} of ${pendingIndices.length} photos. Press the button again to continue.`,
    );
  else
    showToast(
      "info",
      `Queued ${queuedCount} of ${photoCount} photos. ${photoCount - queuedCount} already have an output file.`,
    );
}

extendPlumblineNodes("folder", (node) => {
  if (node.comfyClass !== "PlumblineLoadFolder") return;
  let isQueuing = false;
  const onClick = async () => {
    if (isQueuing) return;
    isQueuing = true;
    await queuePendingPhotos(node).catch(({ message }) => showToast("error", message));
    isQueuing = false;
  };
  node.addWidget("button", BUTTON_LABEL, null, onClick, { serialize: false }).serialize = false;
});
