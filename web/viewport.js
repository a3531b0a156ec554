// Opens Plumbline templates at a readable zoom.
//
// The front end fits a template into 75% of the window, and draws no text below a zoom of 57%.
import { app } from "../../scripts/app.js";
import { isPlumblineNode } from "./utils.js";

const VIEWPORT_FRACTION = 0.88;
const TOOLBAR_HEIGHT = 70; // margin above the nodes, in canvas units

app.registerExtension({
  name: "Plumbline.view",
  setup() {
    const { ds } = app.canvas;
    const fitToBounds = ds.fitToBounds;
    ds.fitToBounds = function (bounds, options) {
      if (!app.canvas.graph?.nodes.some(isPlumblineNode)) return fitToBounds.call(this, bounds, options);
      const [x, y, width, height] = bounds;
      return fitToBounds.call(this, [x, y - TOOLBAR_HEIGHT, width, height + TOOLBAR_HEIGHT], {
        zoom: VIEWPORT_FRACTION,
        ...options,
      });
    };
  },
});
