// Positions each new node in free space near the node that it replaces. Existing nodes do not move.

const TITLE_HEIGHT = 30; // drawn above a node's position
const [NODE_GAP, SEARCH_STEP, SEARCH_RADIUS] = [10, 20, 800];
const COLLAPSED_SIZE = [160, 0];

/** The width and height of each node type that the rules create. */
export const NODE_SIZES = {
  PlumblineLoadFiles: [420, 220],
  PlumblineLoadCheckpoint: [420, 170],
  PlumblinePatchModel: [270, 60],
  PlumblineLoadLora: [340, 130],
  PlumblineControl: [400, 230],
  PlumblineEncode: [400, 520],
  PlumblineSampler: [280, 310],
  PlumblineScheduler: [270, 130],
  PlumblineTrueCFG: [270, 90],
  PlumblineDecode: [230, 80],
  SamplerCustom: [280, 240],
  KSamplerSelect: [270, 60],
  GetImageSize: [200, 70],
  ImageScaleToTotalPixels: [290, 110],
  MarkdownNote: [640, 560],
};

function getBoundingBox({ pos, size, flags }) {
  const { 0: width, 1: height } = flags?.collapsed ? COLLAPSED_SIZE : size;
  return [pos[0], pos[1] - TITLE_HEIGHT, width, height + TITLE_HEIGHT];
}

const boxesOverlap = (a, b) =>
  [0, 1].every((axis) => a[axis] < b[axis] + b[axis + 2] + NODE_GAP && b[axis] < a[axis] + a[axis + 2] + NODE_GAP);
const containsPoint = (group, point) =>
  [0, 1].every((axis) => group[axis] <= point[axis] && point[axis] <= group[axis] + group[axis + 2]);
const getCenter = ([x, y, width, height]) => [x + width / 2, y + height / 2];

/** Returns the candidate [dx, dy] offsets, sorted by distance. */
function listSearchOffsets() {
  const steps = Array.from(
    { length: (2 * SEARCH_RADIUS) / SEARCH_STEP + 1 },
    (_, index) => index * SEARCH_STEP - SEARCH_RADIUS,
  );
  return steps.flatMap((x) => steps.map((y) => [x, y])).sort((a, b) => Math.hypot(...a) - Math.hypot(...b));
}

/** Preserves each node's group membership even if it must overlap another node, because groups are muted as a unit. */
export function positionNewNodes(graph) {
  const occupiedBoxes = graph.nodes.filter(({ isNew }) => !isNew).map(({ json }) => getBoundingBox(json));
  const groups = (graph.json.groups ?? []).map(({ bounding }) => bounding);
  const offsets = listSearchOffsets();
  for (const { json } of graph.nodes.filter(({ isNew }) => isNew)) {
    const [x, y, ...size] = getBoundingBox(json);
    const groupMembership = groups.map((group) => containsPoint(group, [x + SEARCH_STEP, y + TITLE_HEIGHT]));
    const keepsGroupMembership = (box) =>
      groups.every((group, index) => containsPoint(group, getCenter(box)) === groupMembership[index]);
    const candidateBoxes = offsets.map(([dx, dy]) => [x + dx, y + dy, ...size]).filter(keepsGroupMembership);
    const box =
      candidateBoxes.find((box) => !occupiedBoxes.some((other) => boxesOverlap(box, other))) ??
      candidateBoxes[0] ??
      getBoundingBox(json);
    json.pos = [box[0], box[1] + TITLE_HEIGHT];
    occupiedBoxes.push(box);
  }
}

/** Positions a node to the left of all others in its graph. */
export function positionLeftmost({ json, graph }) {
  const otherPositions = graph.nodes.filter((node) => node.json !== json).map((node) => node.json.pos);
  const [left, top] = [0, 1].map((axis) => Math.min(...otherPositions.map((pos) => pos[axis])));
  json.pos = [left - json.size[0] - 4 * NODE_GAP, top];
}
