// Stores each node's messages with the workflow that queued the prompt, across tab switches and page reloads.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { isPlumblineType } from "./utils.js";

const STORAGE_KEY = "Plumbline.messages";
const PACKAGE_DIRECTORY = decodeURIComponent(new URL(import.meta.url).pathname.split("/").at(-2));

const getWorkflowStore = () => app.extensionManager.workflow;
// Identifies a workflow across a reload. Both fields are needed: a copy has the same id, and a reopened template has
// the same path.
const getWorkflowKey = (workflow) => ({ path: workflow.path, id: workflow.activeState?.id });

/** The messages of one workflow's runs. */
class WorkflowMessages {
  workflow; // undefined after a reload, until its tab is opened
  key; // matches the workflow while `workflow` is undefined
  pendingPromptIds = []; // queued or running
  missedPromptId; // the last prompt queued before a disconnect or a reload
  nodeTypes = {}; // execution id -> node type at the time of queuing
  nodes = {}; // execution id -> { promptId, streamedLines, outputLines, error }

  getLines(id, type) {
    const { streamedLines = [], outputLines = streamedLines } = this.#getEntry(id, type);
    return outputLines.flatMap((text) => text.split("\n"));
  }

  getError(id, type) {
    return this.#getEntry(id, type).error;
  }

  // Checks `type`, because a new node may reuse the id of a node that an undo removed.
  #getEntry(id, type) {
    return (this.nodeTypes[id] === type && this.nodes[id]) || {};
  }

  recordValidationErrors(nodeErrors = {}, promptId) {
    for (const [id, { errors }] of Object.entries(nodeErrors)) {
      const error = errors.map(({ message, details }) => [message, details].filter(Boolean).join(": ")).join("\n");
      this.nodes[id] = { promptId, error: isPlumblineType(this.nodeTypes[id]) ? error : undefined };
    }
  }

  finishPrompt(promptId) {
    this.pendingPromptIds = this.pendingPromptIds.filter((otherId) => otherId !== promptId);
  }
}

const EVENT_HANDLERS = {
  // The first event of a run. `nodes` lists the cached nodes, whose messages remain valid.
  execution_cached(messages, { prompt_id, nodes }) {
    for (const [id, { promptId, error }] of Object.entries(messages.nodes)) {
      if (promptId !== prompt_id && (error || !nodes.includes(id))) delete messages.nodes[id];
    }
  },
  "plumbline.notice"(messages, { prompt_id, node, line }) {
    const previousLines = messages.nodes[node]?.promptId === prompt_id ? messages.nodes[node].streamedLines : undefined;
    messages.nodes[node] = { promptId: prompt_id, streamedLines: [...new Set(previousLines).add(line)] };
  },
  executed(messages, { prompt_id, display_node, output }) {
    // Ignore the text outputs of third-party nodes.
    if (output?.text && isPlumblineType(messages.nodeTypes[display_node])) {
      messages.nodes[display_node] = { promptId: prompt_id, outputLines: output.text };
    }
  },
  execution_success: (messages, { prompt_id }) => messages.finishPrompt(prompt_id),
  execution_interrupted(messages, { prompt_id, node_id }) {
    delete messages.nodes[node_id];
    messages.finishPrompt(prompt_id);
  },
  execution_error(messages, { prompt_id, node_id, exception_message, traceback }) {
    // Plumbline's model patches also raise errors inside built-in samplers.
    const isPlumblineError =
      isPlumblineType(messages.nodeTypes[node_id]) || traceback?.some((frame) => frame.includes(PACKAGE_DIRECTORY));
    messages.nodes[node_id] = { promptId: prompt_id, error: isPlumblineError ? exception_message.trim() : undefined };
    messages.finishPrompt(prompt_id);
  },
};

/** The messages of all open workflows. Calls `onChange` after each server event. */
export class MessageStore {
  #workflowMessages = JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "[]").map((entry) =>
    Object.assign(new WorkflowMessages(), entry),
  );
  #taskQueue = Promise.resolve();
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    this.#trackQueuedPrompts();
    for (const [event, handler] of Object.entries(EVENT_HANDLERS)) {
      api.addEventListener(event, ({ detail }) =>
        this.#enqueueTask(() => {
          const messages = this.#workflowMessages.find(({ pendingPromptIds }) =>
            pendingPromptIds.includes(detail.prompt_id),
          );
          if (messages) handler(messages, detail);
        }),
      );
    }
    api.addEventListener("reconnecting", () => this.#markPendingAsMissed());
    // The server sends "status" after it adds a run to the history.
    api.addEventListener("status", () => this.#enqueueTask(() => this.#replayMissedEvents()));
    window.addEventListener("pagehide", () => this.#saveToSession());
    this.#markPendingAsMissed();
    this.#enqueueTask(() => this.#replayMissedEvents());
  }

  getMessages(workflow) {
    this.#workflowMessages = this.#workflowMessages.filter(
      (messages) => !messages.workflow || getWorkflowStore().openWorkflows.includes(messages.workflow),
    );
    const { path, id } = getWorkflowKey(workflow);
    const matchesWorkflow = ({ workflow: boundWorkflow, key }) =>
      boundWorkflow ? boundWorkflow === workflow : key.path === path && key.id === id;
    if (!this.#workflowMessages.some(matchesWorkflow))
      this.#workflowMessages.push(Object.assign(new WorkflowMessages(), { workflow }));
    return Object.assign(this.#workflowMessages.find(matchesWorkflow), { workflow });
  }

  // Runs tasks sequentially, because a fast prompt's events can arrive before the response that contains its id.
  #enqueueTask(task) {
    this.#taskQueue = this.#taskQueue.then(task).then(this.#onChange).catch(console.error);
  }

  #trackQueuedPrompts() {
    const queuePrompt = api.queuePrompt;
    api.queuePrompt = (number, prompt, ...args) => {
      // A long batch may still be queuing after the user has switched tabs.
      const { activeWorkflow, openWorkflows } = getWorkflowStore();
      const owner = [activeWorkflow, ...openWorkflows].find((tab) => getWorkflowKey(tab).id === prompt.workflow?.id);
      const messages = this.getMessages(owner ?? activeWorkflow);
      for (const [id, { class_type }] of Object.entries(prompt.output)) messages.nodeTypes[id] = class_type;

      const response = queuePrompt.call(api, number, prompt, ...args);
      const responseBody = response.catch((error) => error.response ?? {});
      this.#enqueueTask(async () => {
        const { prompt_id, node_errors } = await responseBody;
        if (prompt_id) messages.pendingPromptIds.push(prompt_id);
        messages.recordValidationErrors(node_errors, prompt_id);
      });
      return response;
    };
  }

  #markPendingAsMissed() {
    for (const messages of this.#workflowMessages)
      if (messages.pendingPromptIds.length) messages.missedPromptId = messages.pendingPromptIds.at(-1);
  }

  /** Replays each workflow's last run from /history, if the page was disconnected during it. */
  async #replayMissedEvents() {
    for (const messages of this.#workflowMessages.filter(({ missedPromptId }) => missedPromptId)) {
      const prompt_id = messages.missedPromptId;
      const historyEntry = (await (await api.fetchApi(`/history/${prompt_id}`)).json())[prompt_id];
      if (!historyEntry) continue;
      messages.missedPromptId = undefined;
      for (const [id, output] of Object.entries(historyEntry.outputs)) {
        EVENT_HANDLERS.executed(messages, { prompt_id, display_node: historyEntry.meta[id].display_node, output });
      }
      for (const [event, detail] of historyEntry.status.messages) EVENT_HANDLERS[event]?.(messages, detail);
    }
  }

  #saveToSession() {
    const entries = this.#workflowMessages.map(({ workflow, key, ...fields }) => ({
      ...fields,
      key: workflow ? getWorkflowKey(workflow) : key,
    }));
    const openEntries = entries.filter(({ key }) =>
      getWorkflowStore().openWorkflows.some(({ path }) => path === key.path),
    );
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(openEntries));
  }
}
