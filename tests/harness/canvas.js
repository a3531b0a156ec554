// Graph operations for the browser tests, which run inside the page.
window.driver = {
  getActiveTab: () => app.extensionManager.workflow.activeWorkflow,
  findNode: (type) => app.graph.nodes.find((node) => node.type === type),
  findWidget: (node, name) => node.widgets.find((widget) => widget.name === name),
  runCommand: (id) => app.extensionManager.command.execute(id),
  getPrompt: async () => (await app.graphToPrompt()).output,
  listImages: () => app.graph.nodes.flatMap(({ imgs }) => imgs ?? []).filter(({ naturalWidth }) => naturalWidth),
  showsImage: (file) =>
    driver.listImages().some(({ src }) => new URL(src).searchParams.get("filename")?.includes(file)),
  waitForEvent: (event) => new Promise((resolve) => app.api.addEventListener(event, resolve, { once: true })),
  getPanelText: (type) =>
    driver.findNode(type).widgets.find(({ name }) => name.includes("plumbline-messages")).element.textContent,
  getHeights: (type) => ({
    displayed: driver.findNode(type).size[1],
    serialized: driver.findNode(type).serialize().size[1],
  }),

  // Simulates the server's "executed" event for the node of `type`.
  dispatchExecuted(prompt_id, type, output) {
    const node = String(driver.findNode(type).id);
    app.api.dispatchCustomEvent("executed", { node, display_node: node, output, prompt_id });
  },

  async setSetting(id, value) {
    await app.extensionManager.setting.set(id, value);
    await driver.waitForFrames();
  },

  // The front end adds and removes sockets a frame after a link changes.
  async waitForFrames() {
    for (let frame = 0; frame < 2; frame++) await new Promise(requestAnimationFrame);
  },

  // Opens `workflow` as the template browser does, which fits all nodes into view. Returns the tab's name.
  async openInNewTab(workflow) {
    await app.loadGraphData(workflow, true, true, `Tab ${Date.now() % 1e6}`, { openSource: "template" });
    if (!workflow.nodes.length) Object.assign(app.canvas.ds, { scale: 1, offset: [50, 110] });
    await driver.waitForFrames();
    return driver.getActiveTab().filename;
  },

  // Opens `workflow` and closes all other tabs, because each open tab slows the page.
  async openWorkflow(workflow) {
    const otherTabs = [...app.extensionManager.workflow.openWorkflows];
    const name = await driver.openInNewTab(workflow);
    for (const tab of otherTabs) await app.extensionManager.workflow.closeWorkflow(tab);
    return name;
  },

  clearWorkflow: () => driver.openWorkflow({ nodes: [], links: [], version: 0.4, last_node_id: 0, last_link_id: 0 }),

  async addNodeAndWait(type, values) {
    driver.addNode(type, values);
    await driver.waitForFrames();
  },

  addNode(type, values = {}) {
    const node = LiteGraph.createNode(type);
    node.pos = [100 + 30 * app.graph.nodes.length, 100];
    app.graph.add(node);
    for (const [name, value] of Object.entries(values)) driver.setWidgetValue(node, name, value);
    return node;
  },

  setWidgetValue(node, name, value) {
    driver.findWidget(node, name).setValue(value, { node, canvas: app.canvas });
  },

  setWidgetValues(type, values) {
    for (const [name, value] of Object.entries(values)) driver.setWidgetValue(driver.findNode(type), name, value);
  },

  selectNode(type) {
    app.canvas.selectItems([driver.findNode(type)]);
    app.canvas.canvas.focus();
  },

  reduceWorkload(values) {
    for (const node of app.graph.nodes.filter((node) => node.widgets)) {
      if (driver.findWidget(node, "output_size")?.value === "auto")
        driver.setWidgetValue(node, "output_size", "custom");
      for (const name in values) if (driver.findWidget(node, name)) driver.setWidgetValue(node, name, values[name]);
    }
  },

  // Returns the zoom, and the titles of the nodes that the window edge or a toolbar clips.
  getViewState() {
    const { canvas } = app;
    const getRect = (selector) => document.querySelector(selector).getBoundingClientRect();
    const [canvasRect, sidebarRect, runButtonRect] = [
      "#graph-canvas",
      ".side-tool-bar-container",
      "[data-testid=queue-button]",
    ].map(getRect);
    const isVisible = (point) => {
      const [x, y] = canvas.ds.convertOffsetToCanvas(point);
      return (
        sidebarRect.right < canvasRect.x + x &&
        x < canvasRect.width &&
        runButtonRect.bottom < canvasRect.y + y &&
        y < canvasRect.height
      );
    };
    const listCorners = ({ boundingRect: [x, y, w, h] }) =>
      [x, x + w].flatMap((x) => [
        [x, y],
        [x, y + h],
      ]);
    const clippedTitles = app.graph.nodes
      .filter((node) => !listCorners(node).every(isVisible))
      .map(({ title }) => title);
    return { zoom: canvas.ds.scale, clippedTitles };
  },

  // Returns the titles of each pair of overlapping nodes.
  listOverlappingNodes() {
    const { nodes } = app.graph;
    nodes.forEach((node) => node.updateArea());
    const boxesOverlap = (a, b) =>
      [0, 1].every((axis) => a[axis] < b[axis] + b[axis + 2] && b[axis] < a[axis] + a[axis + 2]);
    const pairs = nodes.flatMap((a, index) => nodes.slice(index + 1).map((b) => [a, b]));
    return pairs.filter(([a, b]) => boxesOverlap(a.boundingRect, b.boundingRect)).map(([a, b]) => [a.title, b.title]);
  },

  // Returns the texts that the nodes display without truncation, on the classic or the Vue canvas.
  listUntruncatedTexts() {
    const leaves = [...document.querySelectorAll(".lg-node *")].filter((element) => !element.childElementCount);
    const texts = leaves.filter((leaf) => leaf.scrollWidth <= leaf.clientWidth).map((leaf) => leaf.textContent.trim());
    app.canvas.ctx.fillText = (text) => texts.push(text);
    app.canvas.draw(true, true);
    delete app.canvas.ctx.fillText;
    return texts;
  },

  // Returns the font size of `line` relative to a socket label, its background color, and its WCAG contrast ratio.
  measureStyle(line) {
    const { color, fontSize } = getComputedStyle(line);
    const backgrounds = [line, line.parentElement].map((element) => getComputedStyle(element).backgroundColor);
    const background = backgrounds.find((cssColor) => cssColor.startsWith("rgb("));
    const toLinear = (value) => (value <= 10 ? value / 3294 : (value / 269 + 0.0521) ** 2.4);
    const [dark, light] = [color, background]
      .map((cssColor) => cssColor.match(/\d+/g).map(toLinear))
      .map(([red, green, blue]) => 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05)
      .sort();
    return { size: parseFloat(fontSize) / LiteGraph.NODE_TEXT_SIZE, background, contrast: light / dark };
  },

  // Returns the text of each descendant of `element` that overflows it or scrolls horizontally.
  listOverflowingTexts(element) {
    const rightEdge = element.getBoundingClientRect().right + 1;
    const hasHorizontalScroll = (child) => child.clientWidth > 0 && child.scrollWidth > child.clientWidth + 1;
    const isClipped = (child) => hasHorizontalScroll(child) || child.getBoundingClientRect().right > rightEdge;
    return [...element.querySelectorAll("*")].filter(isClipped).map((child) => child.textContent);
  },

  connectNodes(source, target, name, output = 0) {
    if (!source.connect(output, target, target.findInputSlot(name)))
      throw new Error(`Cannot link output ${output} of ${source.type} to ${target.type}.${name}`);
  },

  // Builds an Encode node with a distinct source for each input, so that a moved link changes the prompt.
  async buildEncodeGraph({ references, size = "auto", linked = [] }) {
    await driver.clearWorkflow();
    const loader = driver.addNode("PlumblineLoadPipeline");
    const encode = driver.addNode("PlumblineEncode", { output_size: size });
    ["model", "clip", "vae"].forEach((name, output) => driver.connectNodes(loader, encode, name, output));
    const sourceFactories = {
      IMAGE: (number) => driver.addNode("EmptyImage", { color: number }),
      MASK: (number) => driver.addNode("SolidMask", { width: number }),
      STRING: (number) => driver.addNode("PrimitiveString", { value: `text ${number}` }),
      INT: (number) => driver.addNode("PrimitiveInt", { value: 100 + number }),
    };
    const images = Array.from({ length: references }, (_, index) => `images.image${index + 1}`);
    for (const [index, name] of [...images, ...linked].entries()) {
      driver.connectNodes(sourceFactories[encode.inputs[encode.findInputSlot(name)].type](index + 1), encode, name);
    }
    await driver.waitForFrames();
  },

  // Replaces the Plumbline sampler with a KSampler whose latent size differs from Encode's.
  useBuiltinSampler() {
    const sampler = driver.addNode("KSampler", { steps: 1, seed: Date.now() }); // a cached node sends no messages
    driver.connectNodes(driver.findNode("PlumblineLoadFiles"), sampler, "model");
    ["positive", "negative"].forEach((name, output) =>
      driver.connectNodes(driver.findNode("PlumblineEncode"), sampler, name, output),
    );
    driver.connectNodes(driver.addNode("EmptySD3LatentImage", { width: 96, height: 96 }), sampler, "latent_image");
    driver.connectNodes(sampler, driver.findNode("PlumblineDecode"), "samples");
  },

  // Inserts a model patch before the KSampler that a Plumbline model rejects.
  addUnsupportedPatch() {
    const patch = driver.addNode("NAGuidance");
    driver.connectNodes(driver.findNode("PlumblineLoadFiles"), patch, "model");
    driver.connectNodes(patch, driver.findNode("KSampler"), "model");
  },

  enterSubgraph: () => app.canvas.setGraph(app.graph.nodes.find((node) => node.isSubgraphNode()).subgraph),

  // Returns each node of the API prompt as text. Links are expanded recursively, because copying changes node ids.
  async describePrompt() {
    const output = await driver.getPrompt();
    const describeValue = (value) =>
      Array.isArray(value) ? `${describeNode(value[0])}[${value[1]}]` : JSON.stringify(value);
    const describeNode = (id) => {
      const { upload, ...declaredInputs } = output[id].inputs; // in a subgraph, Load Image also sends its button
      const inputs = Object.entries(declaredInputs).map(([name, value]) => `${name}=${describeValue(value)}`);
      return `${output[id].class_type}(${inputs.sort().join(", ")})`;
    };
    return Object.keys(output).map(describeNode).sort();
  },

  async describePromptAfter(edit) {
    await driver.edits[edit]();
    await driver.waitForFrames();
    return driver.describePrompt();
  },

  async replaceWithCopies(copyNodes) {
    const originals = [...app.graph.nodes];
    await copyNodes(originals);
    originals.forEach((node) => app.graph.remove(node));
  },

  convertToSubgraph: (predicate) => app.graph.convertToSubgraph(new Set(app.graph.nodes.filter(predicate))),

  edits: {
    // Dispatches clipboard events, because the front end validates a copy only on that path.
    paste: () =>
      driver.replaceWithCopies((nodes) => {
        app.canvas.selectItems(nodes);
        const event = { clipboardData: new DataTransfer(), bubbles: true };
        for (const type of ["copy", "paste"]) app.canvas.canvas.dispatchEvent(new ClipboardEvent(type, event));
      }),
    duplicate() {
      LGraphCanvas.active_canvas = app.canvas; // normally set by a click on the canvas
      return driver.replaceWithCopies((nodes) => LGraphCanvas.cloneNodes(nodes));
    },
    reopen: async () => app.loadGraphData((await app.graphToPrompt()).workflow, true, true, driver.getActiveTab()),
    groupAll: () => driver.convertToSubgraph(() => true),
    groupEncode: () => driver.convertToSubgraph((node) => node.type === "PlumblineEncode"),
    groupSampler: () => driver.convertToSubgraph((node) => node.type === "PlumblineSampler"),
    groupAllButEncode: () => driver.convertToSubgraph((node) => node.type !== "PlumblineEncode"),
    unpack: () => app.graph.unpackSubgraph(app.graph.nodes.find((node) => node.isSubgraphNode())),
  },
};
