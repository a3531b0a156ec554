// Infers a workflow's models from file names and node types. At run time, the loader detects them from the weights.
import { isPlumblineType } from "../utils.js";
import {
  findUpstreamNodes,
  findProducers,
  getUniqueItem,
  findSourceNode,
  deduplicate,
  resolveValue,
  resolveValues,
} from "./traversal.js";

const FILE_WIDGETS = ["unet_name", "ckpt_name", "model_name"];
const isModelFile = (value) => typeof value === "string" && /\.(safetensors|sft|gguf|ckpt)$/i.test(value);

export const attachesSamplingConfig = ({ type }) =>
  /^Plumbline(Load(Files|Checkpoint|Pipeline)|PatchModel)$/.test(type);

/** Returns whether `link` carries a Plumbline model for every state of the upstream switches. */
export function isPlumblineModel(link) {
  const producers = findProducers(link, "MODEL", attachesSamplingConfig);
  return producers.length > 0 && producers.every(attachesSamplingConfig);
}

/** Returns the paths of the model files that `loader` may load. */
export function listModelFiles(loader) {
  const linkedName = FILE_WIDGETS.find((name) => loader.getInputLink(name));
  const name = linkedName ?? FILE_WIDGETS.find((name) => isModelFile(loader.values[name]));
  return (name ? resolveValues(loader, name) : Object.values(loader.json.widgets_values ?? [])).filter(isModelFile);
}

/** Returns the names whose descriptions a conversion of `workflow` needs. "" stands for a file of unknown name. */
export function listFileNames(workflow) {
  const modelLoaders = workflow.nodes.filter(({ json }) => json.outputs?.some(({ type }) => type === "MODEL"));
  const componentNames = workflow.nodes.flatMap((node) =>
    ["clip_name", "vae_name"].map((name) => resolveValue(node, name)),
  );
  return deduplicate([
    "",
    ...modelLoaders.flatMap(listModelFiles),
    ...componentNames.filter((name) => typeof name === "string"),
  ]);
}

/** Returns the server's description of `name`, a file that `node` loads. */
export function describeFile(node, name) {
  const { fileDescriptions } = node.graph.workflow;
  return fileDescriptions.get(name) ?? fileDescriptions.get("");
}

/** Returns the families that the text encoder of `clipLoader` serves, by its file name and its type. */
function listEncoderFamilies(clipLoader) {
  const families = Object.entries(
    describeFile(clipLoader, resolveValue(clipLoader, "clip_name")).text_encoder_families,
  );
  const acceptsType = ([, clipTypes]) =>
    isPlumblineType(clipLoader.type) || clipTypes.includes(resolveValue(clipLoader, "type"));
  return families.filter(acceptsType).map(([family]) => family);
}

/**
 * Returns the family's settings for each file that `loader` may load, with `variants` and the detected `variant`.
 * A fine-tune may have any name, so the text encoders of `jobs` overrule a family that cannot use them.
 */
export function describeModels(loader, jobs) {
  const encoderFamilies = jobs.flatMap((job) => job.clipLoaders).flatMap(listEncoderFamilies);
  const files = listModelFiles(loader);
  return (files.length ? files : [""]).flatMap((file) => {
    const { model_family: namedFamily, families, variants } = describeFile(loader, file);
    const family = encoderFamilies.includes(namedFamily) ? namedFamily : (encoderFamilies[0] ?? namedFamily);
    return family ? [{ ...families[family], variants }] : [];
  });
}

/** A built-in, third-party or Plumbline sampler. Its model and conditioning may be linked to a separate guider node. */
export class SamplingJob {
  constructor(sampler) {
    this.sampler = sampler;
    this.guider = findSourceNode(sampler.getInputLink("guider")) ?? sampler;
  }

  static findAll(workflow) {
    const outputsGuiderOrModel = ({ json }) => json.outputs?.some(({ type }) => ["GUIDER", "MODEL"].includes(type));
    const jobs = workflow.nodes
      .filter((node) => !node.subgraph && !outputsGuiderOrModel(node))
      .map((node) => new SamplingJob(node));
    return jobs.filter((job) => job.model && job.positive);
  }

  get model() {
    return this.guider.getInputLink("model");
  }

  get positive() {
    return this.guider.getInputLink("positive") ?? this.guider.getInputLink("conditioning");
  }

  get negative() {
    return this.guider.getInputLink("negative");
  }

  get latent() {
    return this.sampler.getInputLink("latent_image") ?? this.sampler.getInputLink("latent");
  }

  get loaders() {
    return findProducers(this.model, "MODEL");
  }

  get models() {
    return this.loaders.flatMap((loader) => describeModels(loader, [this]));
  }

  /**
   * The variant of each of `models`: the Plumbline loader's setting, else the one detected from the name, else
   * undefined.
   */
  get variants() {
    const choice = getUniqueItem(
      findProducers(this.model, "MODEL", attachesSamplingConfig).map((node) => resolveValue(node, "variant")),
    );
    return this.models.map(({ variants, variant }) => variants[choice] ?? variants[variant]);
  }

  get isLayered() {
    return this.models.some((model) => model.has_layers);
  }

  /** Whether the job applies Qwen's prompt template to another family, which only the built-in text encoder allows. */
  get usesForeignTemplate() {
    const usesQwenNode = this.encoders.some(({ type }) => type.startsWith("TextEncodeQwen"));
    return usesQwenNode && this.models.some((model) => !model.has_qwen_encoder_nodes);
  }

  get encoders() {
    return [this.positive, this.negative]
      .flatMap((link) => findUpstreamNodes(link, "CONDITIONING"))
      .filter((node) => node.getInputLink("clip"));
  }

  get clipLoaders() {
    return this.encoders.flatMap((node) => findProducers(node.getInputLink("clip"), "CLIP"));
  }
}

export const findPlumblineJobs = (workflow) =>
  SamplingJob.findAll(workflow).filter((job) => isPlumblineModel(job.model));

/** Returns whether `loader` loads a supported model. `jobs` are the sampling jobs that use it. */
export function loadsSupportedModel(loader, jobs) {
  const files = listModelFiles(loader);
  if (files.length && files.every((file) => describeFile(loader, file).model_family)) return true;
  return jobs.some(
    (job) => job.clipLoaders.length && job.clipLoaders.every((node) => listEncoderFamilies(node).length),
  );
}
