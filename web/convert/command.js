// Registers the Convert to Plumbline command in the Edit menu and the canvas context menu.
import { app } from "../../../scripts/app.js";
import { NOTE_TITLE, convertWorkflow } from "./convert.js";
import { serializeActiveWorkflow } from "./subgraph_values.js";

const COMMAND_ID = "Plumbline.Convert";
const COMMAND_LABEL = "Convert to Plumbline";

function showToast(severity, detail) {
  app.extensionManager.toast.add({ severity, summary: COMMAND_LABEL, detail, life: 15_000 });
}

async function convertOpenWorkflow() {
  const name = findUnusedName(); // before the requests, during which the user may switch tabs
  const { workflow, changes, unsupported, rejection } = await convertWorkflow(serializeActiveWorkflow());
  if (rejection) return showToast("warn", rejection);
  if (!changes.length)
    return showToast("info", ["There is nothing more to convert in this workflow.", ...unsupported].join(" "));
  delete workflow.id; // the front end assigns a new id
  await app.loadGraphData(workflow, true, false, name);
  centerOnNote();
  if (workflow.extra?.linearMode)
    showToast(
      "info",
      ["This is the converted copy. Its graph has a note that lists the changes.", ...unsupported].join(" "),
    );
}

/**
 * Centers the note at 100% zoom, because the canvas draws no text at the zoom that fits a whole workflow. Uses the
 * window size, because the canvas has no size in app mode.
 */
function centerOnNote() {
  const { pos, size } = app.rootGraph.nodes.findLast(({ title }) => title === NOTE_TITLE);
  app.canvas.ds.scale = 1;
  app.canvas.ds.offset = [innerWidth, innerHeight].map((extent, axis) => (extent - size[axis]) / 2 - pos[axis]);
  app.canvas.setDirty(true, true);
}

async function runCommand() {
  try {
    await convertOpenWorkflow();
  } catch (error) {
    showToast("error", error.message);
    throw error;
  }
}

/** Returns a name for the copy. The front end would overwrite a tab or a saved workflow of the same name. */
function findUnusedName() {
  const { activeWorkflow, workflows } = app.extensionManager.workflow;
  const existingNames = new Set(workflows.map(({ filename }) => filename));
  for (let suffix = 1; ; suffix++) {
    const name = `${activeWorkflow.filename} (Plumbline${suffix > 1 ? ` ${suffix}` : ""})`;
    if (!existingNames.has(name)) return name;
  }
}

app.registerExtension({
  name: "Plumbline.convert",
  commands: [{ id: COMMAND_ID, label: COMMAND_LABEL, icon: "pi pi-sync", function: runCommand }],
  menuCommands: [{ path: ["Edit"], commands: [COMMAND_ID] }],
  getCanvasMenuItems: () => [
    null,
    { content: COMMAND_LABEL, callback: () => app.extensionManager.command.execute(COMMAND_ID) },
  ],
});
