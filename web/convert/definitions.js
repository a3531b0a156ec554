// Reads node definitions, in the form of /object_info. A saved workflow stores widget values by index, without names.

const DYNAMIC_COMBO = "COMFY_DYNAMICCOMBO_V3";
const AUTOGROW = "COMFY_AUTOGROW_V3";
const WIDGET_TYPES = ["INT", "FLOAT", "STRING", "BOOLEAN", "COMBO", DYNAMIC_COMBO];
const SEED_NAMES = ["seed", "noise_seed"]; // the front end adds a control to these even if the definition has none
export const SEED_CONTROL = "control_after_generate";

/** Nodes that /object_info may lack: the front end's own note, and the Qwen-Image 2.1 nodes on ComfyUI 0.30. */
const FALLBACK_INPUTS = {
  MarkdownNote: { text: ["STRING"] },
  TextEncodeQwenImage21: {
    prompt: ["STRING"],
    negative_prompt: ["STRING"],
    resolution: ["INT", { default: 1024 }],
    targets: ["INT", { default: 1 }],
  },
  QwenImage21Cache: { device: ["COMBO", { default: "auto" }], dtype: ["COMBO", { default: "default" }] },
};

/** Returns `{ name, type, options }` for each input, required ones first. */
function listInputs(inputs, order = {}, prefix = "") {
  return ["required", "optional"].flatMap((group) =>
    (order[group] ?? Object.keys(inputs[group] ?? {})).map((name) => {
      const [type, options] = inputs[group][name];
      if (Array.isArray(type)) return { name: prefix + name, type: "COMBO", options: { ...options, options: type } };
      return { name: prefix + name, type, options: options ?? {} };
    }),
  );
}

const isWidget = ({ type, options }) => WIDGET_TYPES.includes(options.widgetType ?? type) && !options.forceInput;

function getDefaultValue({ type, options }) {
  const firstChoice = options.options?.[0];
  return options.default ?? firstChoice?.key ?? firstChoice ?? { INT: 0, FLOAT: 0, BOOLEAN: false }[type] ?? "";
}

export class NodeDefinition {
  /** `objectInfo` is the server's reply. A type that it lacks has no inputs, unless FALLBACK_INPUTS lists them. */
  constructor(objectInfo, type) {
    const entry = objectInfo[type];
    this.isInstalled = Boolean(entry);
    this.displayName = entry?.display_name ?? type;
    this.inputs = listInputs(entry?.input ?? { required: FALLBACK_INPUTS[type] }, entry?.input_order);
    this.outputs = (entry?.output ?? []).map((type, index) => ({ name: entry.output_name[index], type }));
  }

  /** The sockets of a new node. An autogrow group starts with its first member. */
  get sockets() {
    return this.inputs
      .filter((input) => !isWidget(input))
      .map(({ name, type, options }) => {
        if (type !== AUTOGROW) return { name, type };
        return { name: this.listMembers(name)[0], type: listInputs(options.template.input)[0].type };
      });
  }

  /** Returns the socket names of the autogrow group `groupName`. */
  listMembers(groupName) {
    const { names } = this.inputs.find(({ name }) => name === groupName).options.template;
    return names.map((name) => `${groupName}.${name}`);
  }

  /**
   * Returns `{ name, value, defaultValue }` for each widget, in saved order. The choice in a dynamic combo decides
   * which widgets follow it, so `getValue(name, index)` supplies the values as they are listed.
   */
  listWidgets(getValue) {
    const widgets = [];
    const addWidget = (name, defaultValue) =>
      widgets.push({ name, defaultValue, value: getValue(name, widgets.length) ?? defaultValue });
    const addInputs = (inputs) => {
      for (const input of inputs.filter(isWidget)) {
        const { name, type, options } = input;
        addWidget(name, getDefaultValue(input));
        if (type === DYNAMIC_COMBO) {
          const choice = options.options.find(({ key }) => key === widgets.at(-1).value);
          addInputs(listInputs(choice?.inputs ?? {}, {}, `${name}.`));
        }
        if (options[SEED_CONTROL] ?? (type === "INT" && SEED_NAMES.includes(name))) addWidget(SEED_CONTROL, "fixed");
      }
    };
    addInputs(this.inputs);
    return widgets;
  }
}
