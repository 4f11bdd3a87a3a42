// One field of the form, made from its definition.

/** @import { Device, Field, Setup, Value } from "../types.js" */
/** @import { Wording } from "./layout.js" */
import { h, lines, spoken } from "../dom.js";
import { browseButton } from "../picker.js";

/** @type {Record<string, string | undefined>} */
const TRUTHS = { true: "Yes", false: "No" };
/** @type {Partial<Record<Field["kind"], string>>} */
const EXAMPLES = { array: "A list, as [1, 2]", tables: 'key = 1, other = "text"', entries: "KEY=VALUE" };

export class Control {
  /**
   * @param {Field} field
   * @param {Wording} wording
   * @param {Setup} setup
   */
  constructor(field, wording, setup) {
    const { name, kind, help } = field;
    const { label, hint, wants = "file or folder" } = wording;
    this.field = field;
    this.input = inputOf(field, wording, setup);
    this.input.id = this.input.name = name;
    if (!hint) this.input.title = help;
    const explanation = hint && h("small", { id: `${name}-hint` }, ...spoken(hint));
    if (hint) this.input.setAttribute("aria-describedby", `${name}-hint`);

    if (kind === "switch") {
      this.element = h(
        "div",
        { class: hint || wording.isWide ? "switch wide" : "switch" },
        h("label", {}, this.input, label),
        explanation,
      );
      return;
    }
    const path = kind === "path" && !(this.input instanceof HTMLSelectElement) && this.input;
    const isWide = wording.isWide || hint || path || this.input instanceof HTMLTextAreaElement;
    this.element = h(
      "div",
      { class: `field${path ? " path" : ""}${isWide ? " wide" : ""}` },
      h("label", { for: name }, label),
      this.input,
      path && browseButton(path, label.replace(", one a line", ""), wants, setup),
      explanation,
    );
  }

  /** @returns {Value} */
  read() {
    const { input, field } = this;
    if (input instanceof HTMLTextAreaElement) return lines(input);
    if (input instanceof HTMLInputElement && field.kind === "switch") return input.checked;
    // The space in a separator counts.
    return field.is_flag ? input.value.trim() : input.value;
  }

  /** @param {Value | undefined} value */
  write(value) {
    const { input } = this;
    const text = [value ?? ""].flat().join("\n");
    if (input instanceof HTMLInputElement && this.field.kind === "switch") {
      input.checked = value === true;
    } else if ([this.read()].flat().join("\n") !== text) {
      if (input instanceof HTMLSelectElement) option(input, text);
      input.value = text;
    }
  }

  /** @param {Device[]} devices */
  offer(devices) {
    if (!(this.input instanceof HTMLSelectElement)) return;
    for (const { device, name, problem } of devices) {
      Object.assign(option(this.input, device), { text: `${device}: ${name}`, disabled: problem !== null });
    }
    const usable = devices.filter(
      ({ kind, problem }) => problem === null && !["cpu", "software"].includes(kind),
    );
    const cards = new Set(usable.map(({ card }) => card)).size;
    if (cards > 1) option(this.input, "all").text = `all: the ${cards} cards together`;
  }
}

/**
 * The option that has `value`, which is added if there is none.
 * @param {HTMLSelectElement} select
 * @param {string} value
 */
function option(select, value) {
  return (
    [...select.options].find((own) => own.value === value) ??
    select.appendChild(h("option", { value }, value))
  );
}

/**
 * @param {Field} field
 * @param {Wording} wording
 * @param {Setup} setup
 */
function inputOf({ name, kind, is_list, choices, default: usual }, wording, setup) {
  if (kind === "switch") return h("input", { type: "checkbox" });
  const ofServer = setup.form[name];
  const words = (/** @type {string} */ choice) => wording.choices?.[choice] ?? TRUTHS[choice] ?? choice;
  const empty = ofServer
    ? `${ofServer}, as the server`
    : (wording.empty ?? (words(usual) || EXAMPLES[kind] || ""));

  if (kind === "choice" || name === "device") {
    // The presets have buttons of their own, and the default comes first.
    const others = choices.filter((choice) => !setup.presets.some((preset) => preset.name === choice));
    const offered = others.filter((choice) => ofServer || (words(choice) !== empty && choice !== "auto"));
    const options = offered.map((choice) => h("option", { value: choice }, words(choice)));
    return h("select", {}, h("option", { value: "" }, empty || "The default"), ...options);
  }
  const isProse = /prompt|caption/.test(name) && kind === "text";
  const attributes = { placeholder: empty, spellcheck: String(isProse), autocapitalize: "off" };
  if (is_list && !wording.isSingle) return h("textarea", { ...attributes, rows: isProse ? 4 : 2 });
  return h("input", { ...attributes, inputmode: kind === "integer" && "numeric" });
}
