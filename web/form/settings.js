// What the form holds: a start, a preset over that, and over both what the user has typed.

/** @import { Form, Setup, Value } from "../types.js" */
import { lastPart } from "../words.js";

/**
 * @typedef {object} State
 * @property {Form} start The usual values, or those of the demo, a config or a run.
 * @property {string | null} preset
 * @property {Form} edits
 * @property {boolean} isDemo
 */

/** Where the form waits while the tab shows something else. The first held all its values as one. */
const DRAFTS = ["lorakiln-form-1", "lorakiln-form-2"];
/** What the form held before it was last replaced, and the words that say so. */
const EARLIER = "lorakiln-earlier-form-1";
const ENDING = ".safetensors";
const USUAL = { trigger: "ohwx", "held-out": "0.1", "save-every": "250", "draw-at-saves": true };

/** @param {Value | undefined} value */
export function isFilled(value) {
  return Array.isArray(value) ? value.length > 0 : Boolean(value);
}

/**
 * `values` without those that the kind of run in `causes` would refuse, or would not be served by.
 * @param {Form} values
 * @param {Form} causes
 */
function applicable(values, causes) {
  const unsuited = [
    causes.full && ["rank", "alpha", "lr"],
    causes["from-lora"] && ["rank", "alpha", "preset"],
    /prodigy|dadapt/.test(String(causes.optimizer)) && ["lr"],
    causes.depth && ["trigger", "caption", "caption-dropout", "sample-prompt"],
    causes.resolution && ["pictures.resolution"],
    causes.epochs && ["steps"],
    causes.steps && ["epochs"],
  ].flatMap((names) => (Array.isArray(names) ? names : []));
  return Object.fromEntries(Object.entries(values).filter(([name]) => !unsuited.includes(name)));
}

export class Settings {
  /** @param {Setup} setup */
  constructor(setup) {
    this.setup = setup;
    const [edits, state] = DRAFTS.map((key) => JSON.parse(sessionStorage.getItem(key) ?? "null"));
    /** @type {State} */
    this.state = state ?? { start: USUAL, preset: "person", edits: edits ?? {}, isDemo: false };
  }

  /** @param {Partial<State>} changes */
  change(changes) {
    this.state = { ...this.state, ...changes };
    sessionStorage.setItem(DRAFTS[1], JSON.stringify(this.state));
  }

  /**
   * @param {string} name
   * @param {Value} value
   */
  edit(name, value) {
    this.change({ edits: { ...this.state.edits, [name]: value } });
  }

  /** @returns {{ state: State, words: string, isUndone: boolean } | null} */
  earlier() {
    return JSON.parse(sessionStorage.getItem(EARLIER) ?? "null");
  }

  /**
   * Keeps what the form holds now, as it is about to be replaced.
   * @param {string} words
   */
  remember(words, isUndone = false) {
    sessionStorage.setItem(EARLIER, JSON.stringify({ state: this.state, words, isUndone }));
  }

  forget() {
    sessionStorage.removeItem(EARLIER);
  }

  /** Swaps the form with the earlier one, so that what has been typed since can be had back too. */
  undo() {
    const earlier = this.earlier();
    if (!earlier) return;
    this.remember(earlier.words, !earlier.isUndone);
    this.change(earlier.state);
  }

  /** What each field shows. */
  values() {
    const { edits } = this.state;
    // A loaded value that its field cannot hold is under `set`, where it would overrule that field.
    const typedIn = this.setup.fields.filter(({ name }) => isFilled(edits[name])).map(({ key }) => key);
    const set = [this.state.start.set ?? []].flat().map(String);
    const start = { ...this.state.start, set: set.filter((line) => !typedIn.includes(line.split("=")[0])) };
    return { ...applicable(start, edits), ...applicable(this.ofPreset(), { ...start, ...edits }), ...edits };
  }

  /** @returns {Form} */
  ofPreset() {
    const { name, purpose, ...flags } =
      this.setup.presets.find((own) => own.name === this.state.preset) ?? {};
    const typed = (/** @type {Value | number} */ value) =>
      typeof value === "number" ? String(value || "") : value;
    return Object.fromEntries(Object.entries(flags).map(([flag, value]) => [flag, typed(value)]));
  }

  /** The edits that hide the preset's own values. */
  overruling() {
    const { edits } = this.state;
    const differs = (/** @type {[string, Value]} */ [name, value]) =>
      name in edits && JSON.stringify(edits[name]) !== JSON.stringify(value);
    return Object.entries(this.ofPreset())
      .filter(differs)
      .map(([name]) => name);
  }

  /** @param {string[]} names */
  dropEdits(names) {
    this.change({
      edits: Object.fromEntries(Object.entries(this.state.edits).filter(([name]) => !names.includes(name))),
    });
  }

  /** Goes back to the usual values. The demo's pictures stay, and its model unless another is typed. */
  leaveDemo() {
    const { start, preset } = this.state;
    this.change({
      start: { ...USUAL, model: start.model, data: start.data },
      preset: preset ?? "person",
      isDemo: false,
    });
  }

  /** Starts over, as in a new tab. */
  clear() {
    this.change({ start: USUAL, preset: "person", edits: {}, isDemo: false });
  }

  /**
   * Takes the place of all that the form holds.
   * @param {Form} form As the server gives it.
   * @param {boolean} isDemo
   */
  load({ data = [], out = "", ...form }, isDemo) {
    const [first = "", ...more] = [data].flat().map(String);
    const [, folder = "", name = ""] = /^(?:(.*)[\\/])?(.*?)(?:\.safetensors)?$/.exec(String(out)) ?? [];
    /** @type {Form} */
    const start = {
      ...form,
      data: first,
      "more-data": more,
      "out-folder": folder || (name && this.setup.folders[0]),
      "out-name": name,
    };
    const pairs = [
      ["sample-every", "save-every"],
      ["sample-every-epochs", "save-every-epochs"],
    ];
    if (pairs.some(([own]) => start[own]) && pairs.every(([own, other]) => start[own] === start[other])) {
      for (const [own] of pairs) delete start[own];
      start["draw-at-saves"] = true;
    }
    this.change({ start, preset: null, edits: {}, isDemo });
  }

  /**
   * @param {string} folder
   * @param {string} name
   */
  join(folder, name) {
    return folder.replace(/[\\/]$/, "") + this.setup.separator + name;
  }

  /** What an empty name and an empty folder stand for. */
  usualOut() {
    const name = lastPart(String(this.values().data ?? "")).replace(/\.(zip|jsonl|toml)$/i, "");
    return { "out-name": name || "my-lora", "out-folder": this.join(this.setup.folders[0], "loras") };
  }

  /** The run's flags, as the server takes them. */
  read() {
    const filled = Object.entries(this.values()).filter(([, value]) => isFilled(value));
    /** @type {Form} */
    const all = { ...this.usualOut(), ...Object.fromEntries(filled) };
    const {
      "out-name": name,
      "out-folder": folder,
      "more-data": more,
      "draw-at-saves": draws,
      ...form
    } = all;
    // A whole model is saved as its own files are.
    const isFolder = form.full && !/\.(safetensors|sft|ckpt|gguf|pt|bin)$/i.test(String(form.model));
    form.out = this.join(
      String(folder),
      isFolder || String(name).endsWith(ENDING) ? String(name) : name + ENDING,
    );
    if (more) form.data = [form.data ?? [], more].flat().map(String);

    const prompts = form["sample-prompt"];
    if (Array.isArray(prompts) && !form.trigger) {
      const subject = `the ${this.state.preset ?? "subject"}`;
      form["sample-prompt"] = prompts.map((prompt) =>
        prompt.replace(/^\[trigger\], /, "").replaceAll("[trigger]", subject),
      );
    }
    if (draws && (prompts || form["samples.prompts"] || form["sample-prompts"])) {
      form["sample-every"] ??= form["save-every"] ?? "";
      form["sample-every-epochs"] ??= form["save-every-epochs"] ?? "";
    }
    return form;
  }
}
