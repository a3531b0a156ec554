// Integrates Load Photo with ComfyUI's mask editor, which ignores EXIF orientation, treats alpha as a mask, and saves a
// copy without metadata. The editor is served the image as Load Photo decodes it, and `painted_on` records the copy's
// source file. A built-in Load Image whose mask feeds a Plumbline node is also served its image upright.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { isPlumblineNode, findWidget } from "./utils.js";

const MASK_EDITOR_FILE = /clipspace-painted-masked-\d+\.png/;
const COMMON_EXTENSIONS = /\.(jpe?g|png|webp)$/i; // Load Image also reads formats that Load Photo rejects
const MASK_OUTPUT_SLOT = 1;

const isLoadPhoto = (node) => node.comfyClass === "PlumblineLoadPhoto";
const isLoadImageMaskSource = (node) =>
  node.comfyClass === "LoadImage" && node.getOutputNodes(MASK_OUTPUT_SLOT)?.some(isPlumblineNode);
const getImageName = (node) => String(findWidget(node, "image")?.value ?? "");
const annotateFileName = (name, type = "input") => (/ \[\w+\]$/.test(name) ? name : `${name} [${type}]`);

function listAllNodes() {
  const root = app.rootGraph;
  return root ? [root, ...root.subgraphs.values()].flatMap(({ nodes }) => nodes) : [];
}

function redirectViewRequests() {
  const apiURL = api.apiURL;
  api.apiURL = function (route) {
    return apiURL.call(this, (route.startsWith("/view?") && getPhotoViewRoute(route)) || route);
  };
}

/** Returns the route that replaces the /view `route`, or undefined if no Load Photo or mask source has that file. */
function getPhotoViewRoute(route) {
  const { filename, subfolder, type } = Object.fromEntries(new URLSearchParams(route.slice("/view?".length)));
  const photo = annotateFileName([subfolder, filename].filter(Boolean).join("/"), type);
  if (MASK_EDITOR_FILE.test(photo)) return;
  // Several nodes may load the same file. Opening the editor selects the node that it was opened on.
  const matchingNodes = listAllNodes().filter((node) => annotateFileName(getImageName(node)) === photo);
  const requestingNodes = matchingNodes.some((node) => node.selected)
    ? matchingNodes.filter((node) => node.selected)
    : matchingNodes;
  const photoRoute = `/plumbline${route}&${new URLSearchParams({ photo })}`;
  if (requestingNodes.some(isLoadPhoto)) return photoRoute;
  if (COMMON_EXTENSIONS.test(filename) && requestingNodes.some(isLoadImageMaskSource))
    return `${photoRoute}&alpha_is_mask=1`;
}

/** Sets `painted_on` when the editor uploads its copy, just before that replaces the `image` widget's value. */
function recordSourceOnMaskUpload() {
  const fetchApi = api.fetchApi;
  api.fetchApi = function (route, options) {
    if (route.startsWith("/upload/") && MASK_EDITOR_FILE.test(options?.body?.get?.("image")?.name)) {
      const unpaintedNodes = listAllNodes().filter(
        (node) => isLoadPhoto(node) && !MASK_EDITOR_FILE.test(getImageName(node)),
      );
      for (const node of unpaintedNodes) findWidget(node, "painted_on").value = getImageName(node);
    }
    return fetchApi.call(this, route, options);
  };
}

app.registerExtension({
  name: "Plumbline.photo",
  init() {
    redirectViewRequests();
    recordSourceOnMaskUpload();
  },
});
