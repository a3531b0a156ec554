// The log of a conversion, and the Markdown note that reports it.
import { isPlumblineType } from "../utils.js";

const getDisplayName = ({ type, definition }) => (isPlumblineType(type) ? definition.displayName : type);

/** Names come from the workflow, and must not be parsed as Markdown. */
const escapeMarkdown = (name) => name.replace(/[\\`*_[\]<>!|&~]/g, "\\$&").replace(/\s+/g, " ");

export class ConversionLog {
  #replacements = new Map();
  #otherChanges = new Set();
  #unsupported = new Set();

  addReplacement(oldNode, replacement) {
    this.#replacements.set(
      getDisplayName(replacement),
      new Set(this.#replacements.get(getDisplayName(replacement))).add(oldNode.type),
    );
  }

  addInsertion(node, reason) {
    this.#otherChanges.add(`${getDisplayName(node)} was added ${reason}.`);
  }

  addRemoval(node, reason) {
    this.#otherChanges.add(`${node.type} was removed: ${reason}.`);
  }

  addUnsupported(node, settings) {
    const title = node.json.title ? ` "${node.json.title}"` : "";
    this.#unsupported.add(`${node.type}${title} was not converted, because ${[...new Set(settings)].join(" and ")}.`);
  }

  get unsupported() {
    return [...this.#unsupported];
  }

  get changes() {
    const replacementLines = [...this.#replacements].map(
      ([replacement, oldTypes]) => `${replacement} replaces ${[...oldTypes].join(", ")}.`,
    );
    return [...replacementLines, ...this.#otherChanges];
  }
}

export function formatNote({
  changes,
  removedInputs,
  removedControls,
  customTypes,
  unconvertedTypes,
  unsupported,
  skipReasons,
  variants,
  samplingHints,
}) {
  const formatSection = (title, lines) =>
    lines.length ? [`### ${title}`, lines.map((line) => `- ${escapeMarkdown(line)}`).join("\n")] : [];
  const removalLines = removedInputs.length
    ? [`These subgraph inputs are no longer used, and were removed: ${removedInputs.join(", ")}.`]
    : [];
  if (removedControls.length)
    removalLines.push(`These app controls are no longer used, and were removed: ${removedControls.join(", ")}.`);
  const unconvertedLines = unconvertedTypes.length
    ? [`These nodes remain, so the image may differ from the official one: ${unconvertedTypes.join(", ")}.`]
    : [];
  const customLines = customTypes.length
    ? [`Your custom shift, sampler or scheduler is used instead of the official one: ${customTypes.join(", ")}.`]
    : [];
  const officialSettings = variants.map(
    ({ label, steps, cfg }) => `${label}: ${steps ? `${steps} steps` : "its author's steps"} at CFG ${cfg}.`,
  );
  return [
    "This is a copy. **A seed will give a different image** than it did in the original.",
    ...formatSection("Not converted", [...unsupported, ...customLines, ...unconvertedLines, ...skipReasons]),
    ...formatSection("Steps and CFG", ["Your values are unchanged.", ...new Set(officialSettings), ...samplingHints]),
    ...formatSection("What changed", [...changes, ...removalLines]),
  ].join("\n\n");
}
