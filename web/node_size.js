// Sizes new nodes so that prompts and file names are readable.
import { extendPlumblineNodes } from "./utils.js";

const MIN_PROMPT_HEIGHTS = { prompt: 160, negative_prompt: 80 };
const WIDE_NODE_WIDTH = 480; // fits a label and a long model file name, or a line of Verify's report

const isFileWidget = ({ name }) => name.endsWith("_name") || name === "pipeline";

extendPlumblineNodes("room", (node) => {
  const widgets = node.widgets ?? [];
  // Set as minimum heights, because the front end shrinks a node to its minimum when an input is added or removed.
  for (const widget of widgets.filter(({ name }) => name in MIN_PROMPT_HEIGHTS)) {
    widget.options.getMinHeight = () => MIN_PROMPT_HEIGHTS[widget.name];
  }
  const isWide = widgets.some(isFileWidget) || node.comfyClass === "PlumblineVerify";
  node.setSize([Math.max(node.size[0], isWide ? WIDE_NODE_WIDTH : 0), Math.max(node.size[1], node.computeSize()[1])]);
});
