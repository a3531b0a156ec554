// Makes a bypassed Blend pass its `edited` input through.
//
// A bypassed node forwards its first input of a matching type. For Blend that is `original`, so the run would save the
// unedited photo. During `graphToPrompt`, that input therefore has a type that matches no output.
import { app } from "../../scripts/app.js";
import { addSerializeHook, extendPlumblineNodes, walkNodes } from "./utils.js";

const BYPASS_MODE = 4;
const [IMAGE_TYPE, UNMATCHABLE_TYPE] = ["IMAGE", "PLUMBLINE_ORIGINAL"];

const isBlend = (node) => node.comfyClass === "PlumblineBlend";
const findOriginalInput = (node) => node.inputs.find(({ name }) => name === "original");
const isBypassedWithActiveEdit = (node) =>
  node.mode === BYPASS_MODE && node.getInputNode(node.findInputSlot("edited"))?.mode !== BYPASS_MODE;

app.registerExtension({
  name: "Plumbline.bypass",
  setup() {
    const graphToPrompt = app.graphToPrompt;
    app.graphToPrompt = async function (graph = app.rootGraph, ...args) {
      const blendNodes = [...walkNodes(graph)].map(({ node }) => node).filter(isBlend);
      const originalInputs = blendNodes.filter(isBypassedWithActiveEdit).map(findOriginalInput);
      for (const input of originalInputs) input.type = UNMATCHABLE_TYPE;
      try {
        return await graphToPrompt.call(this, graph, ...args);
      } finally {
        for (const input of originalInputs) input.type = IMAGE_TYPE;
      }
    };
  },
});

// The prompt embeds the serialized workflow, which must keep the input's real type.
extendPlumblineNodes("bypass.saved", (node) => {
  if (isBlend(node)) addSerializeHook(node, (json) => (findOriginalInput(json).type = IMAGE_TYPE));
});
