// The form's fields in their sections, with a search over them and each problem beside its field.

/** @import { Device, Form, Problem, Setup } from "../types.js" */
/** @import { Section, Wording } from "./layout.js" */
import { find, h, part, say, showProblem } from "../dom.js";
import { count } from "../words.js";
import { Control } from "./control.js";
import { INPUTS, layOut, SECTIONS, USUAL } from "./layout.js";
import { isFilled } from "./settings.js";

/** @typedef {{ details: HTMLDetailsElement, names: string[], build: () => void }} Fold */

export class Fields {
  /** @param {Setup} setup */
  constructor(setup) {
    const { fields, label, others } = layOut(setup.fields);
    this.setup = setup;
    this.definitions = fields;
    this.label = label;
    /** Those of the sections that have been opened. @type {Map<string, Control>} */
    this.controls = new Map();
    /** @type {Form} */
    this.values = {};
    /** @type {Device[]} */
    this.devices = [];
    /** @type {Map<string, HTMLElement>} */
    this.problems = new Map();

    part("inputs").append(...this.build(INPUTS));
    part("usual").append(...this.build(USUAL));
    const first = SECTIONS.map((section) => this.fold(section));
    const rest = others.map((section) => this.fold(section));
    this.folds = [...first, ...rest];
    part("sections").append(...first.map(({ details }) => details));
    part("other-sections").append(...rest.map(({ details }) => details));
    const search = find("setting-search", HTMLInputElement);
    search.addEventListener("input", () => this.search(search.value));
  }

  /** @param {Record<string, Wording>} wordings */
  build(wordings) {
    return Object.entries(wordings).flatMap(([name, wording]) => {
      const field = this.definitions.get(name);
      if (!field) return [];
      const control = new Control(field, wording, this.setup);
      if (name === "device") control.offer(this.devices);
      control.write(this.values[name]);
      this.controls.set(name, control);
      return [control.element];
    });
  }

  /**
   * A section whose fields are made when they are first needed, as there are hundreds.
   * @param {Section} section
   * @returns {Fold}
   */
  fold({ title, hint, fields }) {
    const grid = h("div", { class: "fields" });
    const summary = h("summary", {}, title);
    const details = h("details", {}, summary, hint && h("p", { class: "hint" }, hint), grid);
    const build = () => void (grid.hasChildNodes() || grid.append(...this.build(fields)));
    summary.addEventListener("click", build);
    details.addEventListener("toggle", build);
    return { details, names: Object.keys(fields), build };
  }

  /**
   * @param {Form} values
   * @param {Record<string, string>} placeholders
   */
  show(values, placeholders) {
    this.values = values;
    for (const [name, control] of this.controls) control.write(values[name]);
    for (const [name, text] of Object.entries(placeholders)) part(name).setAttribute("placeholder", text);
    const others = this.folds.slice(SECTIONS.length).flatMap(({ names }) => names);
    for (const { details, names } of [...this.folds, { details: part("other-sections"), names: others }]) {
      const filled = names.filter((name) => isFilled(values[name])).length;
      details.firstElementChild?.setAttribute("data-filled", filled ? `${filled} set` : "");
    }
  }

  /** @param {Device[]} devices */
  offer(devices) {
    this.devices = devices;
    this.controls.get("device")?.offer(devices);
  }

  /** @param {string} text */
  search(text) {
    const plain = (/** @type {string} */ words) => words.toLowerCase().replace(/[-_.:\s]+/g, " ");
    const words = plain(text).split(" ").filter(Boolean);
    const matches = (/** @type {string} */ name) => {
      const { key, help, choices } = this.definitions.get(name) ?? {};
      const all = plain(`${name} ${key ?? ""} ${this.label(name)} ${help} ${choices}`);
      return words.every((word) => all.includes(word));
    };
    for (const { details, names, build } of this.folds) {
      details.hidden = !names.some(matches);
      details.open = words.length > 0 && !details.hidden;
      if (details.open) build();
      for (const name of names) this.controls.get(name)?.element.toggleAttribute("hidden", !matches(name));
    }
    const others = find("other-sections", HTMLDetailsElement);
    others.hidden = !others.querySelector("details:not([hidden])");
    others.open = words.length > 0;
    const above = Object.entries({ ...INPUTS, ...USUAL }).filter(([name]) => matches(name));
    const found = this.folds.flatMap(({ names }) => names.filter(matches)).length;
    const rest = above.length > 0 ? ` Above: ${above.map(([name]) => this.label(name)).join(", ")}.` : "";
    say(part("setting-count"), words.length > 0 ? `${count(found, "setting")} found.${rest}` : "");
  }

  /**
   * Opens the section of a field, and returns its control.
   * @param {string} name
   */
  reveal(name) {
    const fold = this.folds.find(({ names }) => names.includes(name));
    fold?.build();
    for (const details of [fold?.details, fold?.details.closest("#other-sections")]) {
      if (details) Object.assign(details, { open: true, hidden: false });
    }
    const control = this.controls.get(name);
    if (control) control.element.hidden = false;
    return control;
  }

  /** @param {Map<string, Problem>} problems By the names of their fields. */
  showProblems(problems) {
    for (const [name, element] of this.problems) {
      if (problems.has(name)) continue;
      element.remove();
      this.problems.delete(name);
      this.controls.get(name)?.input.removeAttribute("aria-invalid");
    }
    for (const [name, problem] of problems) {
      const element =
        this.problems.get(name) ?? h("div", { id: `${name}-problem`, class: "wide", role: "alert" });
      if (!this.problems.has(name)) {
        const control = this.reveal(name);
        control?.element.after(element);
        control?.input.setAttribute("aria-invalid", "true");
        control?.input.setAttribute("aria-errormessage", element.id);
      }
      this.problems.set(name, element);
      showProblem(element, problem);
    }
  }

  /** @param {string} key */
  ofKey(key) {
    return this.setup.fields.find((field) => field.key === key);
  }
}
