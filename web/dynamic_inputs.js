// Preserves links when a node is pasted, duplicated, or moved into or out of a subgraph.
//
// The front end restores a link by input index, so a copy must list its inputs in the original's order. Dynamic inputs
// break that order. They are named "group.member", such as images.image2 and output_size.width.
import { extendPlumblineNodes, getInputGroup } from "./utils.js";

const isDynamic = ({ name }) => name.includes(".");
const getMemberNumber = ({ name }) => Number(name.match(/\d*$/)[0]);
const findLastSlotInGroup = (node, input) =>
  node.inputs.findLastIndex(({ name }) => getInputGroup(name) === getInputGroup(input.name));

/** `configure` appends the serialized inputs that a new node lacks. Inserts them into their group beforehand. */
function preserveInputOrder(node) {
  const configure = node.configure;
  node.configure = function (json) {
    const missingInputs = (json.inputs ?? []).filter((input) => isDynamic(input) && this.findInputSlot(input.name) < 0);
    for (const input of missingInputs.sort((a, b) => getMemberNumber(a) - getMemberNumber(b))) {
      this.inputs.splice(findLastSlotInGroup(this, input) + 1, 0, { ...input, link: null });
    }
    return configure.call(this, json);
  };
}

/** Forwards to the front end's autogrow handler only the link changes that must add or remove a socket. */
function filterAutogrowEvents(node) {
  const onConnectionsChange = node.onConnectionsChange;
  const disconnectedLinks = new Map();

  // Creating a subgraph disconnects and reconnects sockets, and front end 1.47 would compact them in between, dropping
  // reference images. Iterates in reverse, because removing a socket shifts those after it.
  function flushDisconnections() {
    for (const [slot, input] of [...node.inputs.entries()].reverse()) {
      if (disconnectedLinks.has(input.name) && node.graph && !node.isInputConnected(slot)) {
        onConnectionsChange?.call(node, LiteGraph.INPUT, slot, false, disconnectedLinks.get(input.name), input);
      }
    }
    disconnectedLinks.clear();
  }

  node.onConnectionsChange = function (slotType, slot, isConnected, link, ...args) {
    const input = slotType === LiteGraph.INPUT && this.inputs[slot];
    const isNumbered = input && isDynamic(input) && getMemberNumber(input) > 0;
    if (isNumbered && !isConnected) {
      disconnectedLinks.set(input.name, link);
      queueMicrotask(flushDisconnections);
    } else if (!isNumbered || slot === findLastSlotInGroup(this, input)) {
      // During a load, an event for any other slot would rebuild the next socket and move image2 after image10.
      onConnectionsChange?.call(this, slotType, slot, isConnected, link, ...args);
    }
  };
}

extendPlumblineNodes("sockets", (node) => {
  preserveInputOrder(node);
  filterAutogrowEvents(node);
});
