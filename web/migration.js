// Repairs `slot_index` in workflows derived from a Plumbline 0.1.1 template.
import { app } from "../../scripts/app.js";
import { listSerializedNodes } from "./utils.js";

app.registerExtension({
  name: "Plumbline.saved",
  beforeConfigureGraph(workflow) {
    // A null `slot_index` survives serialization, and the front end rejects a pasted node that has one.
    for (const output of listSerializedNodes(workflow).flatMap((node) => node.outputs ?? [])) {
      if (output.slot_index === null) delete output.slot_index;
    }
  },
});
