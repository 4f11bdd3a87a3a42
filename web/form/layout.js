// Where the usual settings are in the form, and their words. All others follow, as the server defines them.

/** @import { Field } from "../types.js" */
/** @import { Wanted } from "../picker.js" */

/**
 * @typedef {object} Wording
 * @property {string} label
 * @property {string} [empty] What an empty field means, in place of the default's own words.
 * @property {Wanted} [wants] What its Browse button looks for.
 * @property {Record<string, string>} [choices] Words in place of the choices' names.
 * @property {boolean} [isWide]
 * @property {boolean} [isSingle] Whether the page takes one value of a flag that may be repeated.
 * @property {string} [hint]
 */

/** @typedef {{ title: string, hint?: string, fields: Record<string, Wording> }} Section */

const FETCHED = "The model’s own, or fetched once";

/** What comes before the presets. @type {Record<string, Wording>} */
export const INPUTS = {
  model: { label: "Model", wants: "model", empty: "A checkpoint, a diffusers folder or a Hugging Face id" },
  data: {
    label: "Picture folder",
    wants: "folder",
    isSingle: true,
    empty: "A folder, or add pictures below",
  },
};

/** @type {Record<string, Wording>} */
export const USUAL = {
  trigger: { label: "Trigger word", empty: "None" },
  steps: { label: "Steps", empty: "Automatic" },
  epochs: { label: "Or epochs", empty: "None" },
  repeats: { label: "Repeats" },
  resolution: { label: "Resolution", empty: "The model’s" },
  "save-every": { label: "Save every N steps", empty: "Never" },
  "save-every-epochs": { label: "Save every N epochs", empty: "Never" },
  "sample-prompt": { label: "Sample prompts, one a line" },
  "draw-at-saves": { label: "Draw them at each save", isWide: true },
  score: { label: "Score the samples, and recommend a save", isWide: true },
  "out-name": { label: "Name", isWide: true },
  "out-folder": { label: "Save in", wants: "folder" },
};

/** @type {Section[]} */
export const SECTIONS = [
  {
    title: "Several folders",
    fields: {
      "more-data": { label: "More picture folders, one a line", wants: "folder" },
      folders: {
        label: "Folders with settings of their own, one a line",
        empty: 'folder = "close-ups", repeats = 3',
        hint: "Each line takes any key of the table [pictures], and has this form’s value for the rest.",
      },
    },
  },
  {
    title: "Editing",
    hint: "The picture folder holds the results, and their captions are the instructions. A reference is named like its result.",
    fields: {
      references: { label: "Reference folders, one a line", wants: "folder" },
      "sample-reference": { label: "References for samples, one a line", wants: "picture" },
    },
  },
  {
    title: "Regularization and DreamBooth",
    hint: "Pictures of the subject’s class keep the model from forgetting it. Give a folder of them, or a prompt for the model to draw them from.",
    fields: {
      "reg-data": { label: "Regularization folder", wants: "folder" },
      "class-prompt": { label: "Class prompts, one a line" },
      "class-pictures": { label: "Class pictures" },
      "prior-weight": { label: "Weight of their loss" },
      "class-data": { label: "Folder for class pictures", wants: "folder", empty: "Beside the result" },
    },
  },
  {
    title: "Full fine-tune and depth",
    fields: {
      full: { label: "Train the whole model" },
      "bf16-weights": { label: "Keep its weights in bf16" },
      depth: {
        label: "Depth maps",
        hint: "With these, the run learns depth, and needs no captions or prompts.",
      },
    },
  },
  {
    title: "Turbo and other distilled models",
    fields: {
      "base-lora": { label: "Training adapters, one a line", wants: "LoRA", empty: "FILE, or FILE:STRENGTH" },
      distilled: { label: "Distilled", empty: "As its index or its name says", isWide: true },
    },
  },
  {
    title: "Recipe",
    fields: {
      adapter: { label: "Kind", empty: "LoRA", choices: { lora: "LoRA", lokr: "LoKr", loha: "LoHa" } },
      "lokr-factor": { label: "LoKr’s factor", empty: "Automatic" },
      "dora-axis": {
        label: "Magnitudes (DoRA)",
        empty: "None",
        choices: { input: "For each input", output: "For each output" },
      },
      preset: {
        label: "Layers",
        empty: "The transformers",
        isSingle: true,
        choices: { "attn-only": "Only attention", full: "Convolutions too" },
      },
      rank: { label: "Rank" },
      alpha: { label: "Alpha", empty: "The rank" },
      lr: { label: "Learning rate", empty: "Automatic" },
      batch: { label: "Batch" },
      optimizer: { label: "Optimizer" },
      "caption-lines": {
        label: "Lines of a caption",
        empty: "As the model has it",
        choices: { first: "The first", all: "All", random: "One at random" },
      },
      "caption-dropout": { label: "Caption dropout", empty: "0" },
      seed: { label: "Seed" },
      "held-out": {
        label: "Share held out",
        empty: "0",
        hint: "Held-out pictures are not trained on. If their loss rises, the run has begun to learn the others by heart.",
      },
      caption: { label: "Caption for pictures that have none", isWide: true },
      "from-lora": { label: "Go on from this LoRA", wants: "LoRA" },
      flip: { label: "Mirror pictures" },
      "shuffle-tags": { label: "Shuffle tags" },
      "text-lora": { label: "Train the text encoder too" },
    },
  },
  {
    title: "Hardware",
    fields: {
      device: { label: "Device", empty: "Automatic" },
      vram: { label: "GPU budget", empty: "Free, or 6GiB" },
      ram: { label: "Host budget", empty: "Free, or 16GiB" },
      engine: { label: "Engine", empty: "Automatic", choices: { native: "lorakiln’s own", burn: "Burn" } },
      precision: { label: "Precision", empty: "Automatic" },
      quantize: { label: "Quantize", empty: "No" },
      fallback: { label: "If nothing fits" },
    },
  },
  {
    title: "Separate model files",
    fields: {
      vae: { label: "VAE", wants: "model" },
      "clip-l": { label: "CLIP-L", wants: "model" },
      t5: { label: "T5", wants: "model" },
      "t5-tokenizer": { label: "T5’s tokenizer", empty: FETCHED },
      "text-encoder": { label: "Qwen3 text encoder", wants: "model" },
      tokenizer: { label: "Qwen’s tokenizer", empty: FETCHED },
    },
  },
];

/** The headings of the other settings, by a flag's heading or a key's table. @type {Record<string, string | undefined>} */
const GROUPS = {
  Run: "Anything else",
  Model: "Model",
  Pictures: "Pictures and captions",
  pictures: "Pictures and captions",
  held_out: "Held-out pictures",
  saving: "Saves and samples",
  samples: "Saves and samples",
  Recipe: "Rates and weighting",
  adapter: "LoRA",
  flow: "Timesteps of flow matching",
};

/** The fields that only the page has, each with the flag that it is a part of. @type {Record<string, [string, Partial<Field>]>} */
const PARTS = {
  "more-data": ["data", {}],
  "out-name": ["out", { kind: "text" }],
  "out-folder": ["out", {}],
  "draw-at-saves": [
    "sample-every",
    { kind: "switch", help: "Otherwise they are drawn before the first step and after the last" },
  ],
};

/** @param {string} name */
function humanized(name) {
  const words = name.replace(/[-_]/g, " ").replaceAll(".", ": ");
  return words.charAt(0).toUpperCase() + words.slice(1);
}

/**
 * Each field and its label by its name, and the sections of those that have no place above.
 * @param {Field[]} defined
 */
export function layOut(defined) {
  const fields = new Map(defined.map((field) => [field.name, field]));
  for (const [name, [flag, changes]] of Object.entries(PARTS)) {
    const whole = fields.get(flag);
    if (whole) fields.set(name, { ...whole, name, ...changes });
  }
  const placed = [INPUTS, USUAL, ...SECTIONS.map((section) => section.fields)].flatMap(Object.keys);
  /** @type {Map<string, Section>} */
  const others = new Map();
  for (const { name, group, help } of defined.filter(({ name }) => ![...placed, "out"].includes(name))) {
    const title = GROUPS[group] ?? humanized(group);
    const section = others.get(title) ?? { title, fields: {} };
    section.fields[name] = { label: humanized(name), hint: help, isWide: true };
    others.set(title, section);
  }
  /** @type {Record<string, Wording | undefined>} */
  const wordings = Object.assign(
    {},
    INPUTS,
    USUAL,
    ...[...SECTIONS, ...others.values()].map((own) => own.fields),
  );
  /** @param {string} name */
  const label = (name) => wordings[name === "out" ? "out-name" : name]?.label.replace(", one a line", "");
  return { fields, label, others: [...others.values()].sort((a, b) => a.title.localeCompare(b.title)) };
}
