// The DOM widget that displays messages below a node's inputs.
import { app } from "../../scripts/app.js";
import { addSerializeHook } from "./utils.js";

const PANEL_CLASS = "plumbline-messages";
const WIDGET_MARGIN = 10; // pixels that the front end leaves around a DOM widget
const HEIGHT_TOLERANCE = 12; // pixels by which the front end's layout may exceed `computeSize()`

const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);

document.head.append(createElement("link", { rel: "stylesheet", href: new URL("message_panel.css", import.meta.url) }));

const panels = new WeakMap(); // node -> panel, or null once its panel was removed
let panelCount = 0;

class MessagePanel {
  constructor(node) {
    this.node = node;
    this.height = 0;
    this.userHeight = node.size[1];
    this.content = createElement("div", { className: PANEL_CLASS });
    const container = createElement("div");
    container.append(this.content);
    const height = () => this.height + 2 * WIDGET_MARGIN;
    // The panel is not an input: exclude it from prompts, serialized workflows and the properties panel.
    const options = { serialize: false, hideInPanel: true };
    const layout = { margin: WIDGET_MARGIN, getMinHeight: height, getMaxHeight: height, hideOnZoom: false };
    // The name must be unique, or the Vue canvas keeps displaying the removed panel of the same name.
    this.widget = node.addDOMWidget(`${PANEL_CLASS}-${panelCount++}`, PANEL_CLASS, container, {
      ...options,
      ...layout,
    });
    this.widget.serialize = false;
    // In front end 1.47, subgraph nodes do not accept added widgets.
    this.widget.hidden = !node.widgets.some(({ name }) => name === this.widget.name);
    this.observer = new ResizeObserver(() => this.fitToContent());
    this.observer.observe(this.content);
    app.canvas.setDirty(true, true); // the front end positions or hides a DOM widget only on a redraw
  }

  renderRows(rows) {
    const text = rows.map((row) => row.text).join("\n");
    if (text === this.text) return;
    this.text = text;
    const isCopyable = this.node.comfyClass === "PlumblineVerify" || rows.some(({ kind }) => kind === "error");
    this.content.replaceChildren(
      ...(isCopyable ? [createCopyButton(text, this.content)] : []),
      ...rows.map(createRowElement),
    );
  }

  /** Returns the node height that the user set, excluding the space added for this panel. */
  getHeightWithoutPanel() {
    const height = this.node.size[1];
    if (height > this.node.computeSize()[1] + HEIGHT_TOLERANCE) this.userHeight = height;
    return Math.min(this.userHeight, height);
  }

  /** Calls `update`, which changes the panel's height, and resizes the node to match. */
  updateAndResize(update) {
    this.userHeight = this.getHeightWithoutPanel();
    update();
    this.node.setSize([this.node.size[0], Math.max(this.userHeight, this.node.computeSize()[1])]);
    this.node.setDirtyCanvas(true, true);
  }

  /** Resizes the panel to the rendered height of its text. */
  fitToContent() {
    if (this.content.offsetWidth < this.node.size[0] / 2) return; // off screen, or not yet laid out
    this.updateAndResize(() => (this.height = this.content.offsetHeight));
  }

  remove() {
    this.observer.disconnect();
    this.updateAndResize(() => this.node.removeWidget(this.widget));
  }
}

function createRowElement({ kind, text }) {
  return createElement("div", { className: kind ? `plumbline-${kind}` : "", textContent: text });
}

function createCopyButton(text, content) {
  const button = createElement("button", { className: "plumbline-copy", textContent: "Copy" });
  button.onclick = async () => {
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } else {
      // `navigator.clipboard` is undefined outside a secure context, such as plain HTTP to a remote server.
      getSelection().selectAllChildren(content);
      button.textContent = "Press Ctrl+C";
    }
  };
  return button;
}

/** The front end treats any change of a node's serialized state as an edit, which clears the redo stack. */
function serializeSizeWithoutPanel(node) {
  addSerializeHook(node, (json) => {
    const panel = panels.get(node);
    if (panel) json.size = [json.size[0], panel.getHeightWithoutPanel()];
  });
}

/**
 * Displays `rows` of `{ text, kind }` on `node`, or removes its panel if `rows` is empty. `kind` is "warning", "error"
 * or undefined.
 */
export function updatePanel(node, rows) {
  if (rows.length) {
    if (!panels.has(node)) serializeSizeWithoutPanel(node);
    if (!panels.get(node)) panels.set(node, new MessagePanel(node));
    panels.get(node).renderRows(rows);
  } else if (panels.get(node)) {
    panels.get(node).remove();
    panels.set(node, null);
  }
}
