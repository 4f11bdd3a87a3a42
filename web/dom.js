// Building elements. Text only ever becomes text nodes, and the server's policy forbids the rest.

/** @import { Problem } from "./types.js" */
import { Failure, problemOf, RECONNECTED } from "./api.js";
import { sentence } from "./words.js";

/** @typedef {Node | string | null | false | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string | number | boolean>} attributes `false` leaves one out.
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) element.setAttribute(name, value === true ? "" : String(value));
  }
  element.append(...present(children));
  return element;
}

/** @param {Child[]} children */
function present(children) {
  return children.filter((child) => typeof child === "string" || child instanceof Node);
}

/**
 * @param {Record<string, string | number | boolean>} attributes
 * @param {() => unknown} action
 * @param {Child[]} children
 */
export function button(attributes, action, ...children) {
  const element = h("button", { type: "button", ...attributes }, ...children);
  element.addEventListener("click", action);
  return element;
}

/**
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} type
 */
export function find(id, type) {
  const element = document.getElementById(id);
  if (!(element instanceof type)) throw new Error(`the page has no ${type.name} #${id}`);
  return element;
}

/** @param {string} id */
export function part(id) {
  return find(id, HTMLElement);
}

/**
 * The lines of a field that are not blank.
 * @param {{ value: string }} field
 */
export function lines({ value }) {
  return value.split("\n").filter((line) => line.trim());
}

/**
 * Shows a template of index.html as the page's content.
 * @param {string} id
 */
export function mount(id) {
  part("view").replaceChildren(find(id, HTMLTemplateElement).content.cloneNode(true));
}

/** @type {WeakMap<Element, string>} */
const shown = new WeakMap();

/**
 * Fills `element` anew if `data` has changed. Focus goes to the child with the same `data-key`.
 * @param {Element} element
 * @param {unknown} data
 * @param {() => Child[]} build
 */
export function render(element, data, build) {
  const stamp = JSON.stringify([data]);
  if (shown.get(element) === stamp) return;
  shown.set(element, stamp);
  const key = element.contains(document.activeElement) && document.activeElement?.getAttribute("data-key");
  element.replaceChildren(...present(build()));
  const heir = key && element.querySelector(`[data-key="${CSS.escape(key)}"]`);
  if (heir instanceof HTMLElement) heir.focus({ preventScroll: true });
}

/**
 * Leaves an unchanged text alone, so that it stays selected and is not read out again.
 * @param {Element} element
 * @param {string} text
 */
export function say(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * One of the program's messages as a sentence, with what it has in backticks set off.
 * @param {string} message
 */
export function spoken(message) {
  return sentence(message)
    .split(/`([^`]*)`/)
    .map((text, place) => (place % 2 ? h("code", {}, text) : text));
}

/**
 * @param {Element} element
 * @param {Problem | null} problem
 * @param {Child[]} actions Buttons that deal with it.
 */
export function showProblem(element, problem, ...actions) {
  const isSilence = problem instanceof Failure && problem.status === 0;
  render(element, [problem?.message, problem?.remedy], () => [
    problem &&
      h(
        "p",
        { class: isSilence ? "problem silence" : "problem" },
        h("b", {}, ...spoken(problem.message)),
        " ",
        ...spoken(problem.remedy),
        actions.length > 0 && h("span", { class: "tools" }, ...actions),
      ),
  ]);
}

addEventListener(RECONNECTED, () => {
  for (const { parentElement } of document.querySelectorAll(".silence")) {
    if (parentElement) showProblem(parentElement, null);
  }
});

/**
 * Makes a function that does `work`, unless it is still at it, and shows any failure in `problems`.
 * @template {unknown[]} Arguments
 * @param {Element} problems
 * @param {(...given: Arguments) => Promise<unknown>} work
 * @returns {(...given: Arguments) => Promise<void>}
 */
export function action(problems, work) {
  let isBusy = false;
  return async (...given) => {
    if (isBusy) return;
    isBusy = true;
    showProblem(problems, await work(...given).then(() => null, problemOf));
    isBusy = false;
  };
}

/**
 * Calls `work` in place of sending a form.
 * @param {string} id
 * @param {() => unknown} work
 */
export function onSubmit(id, work) {
  part(id).addEventListener("submit", (event) => {
    event.preventDefault();
    work();
  });
}

/**
 * A list that is folded away if it is long, and whose lines are only built once it is opened.
 * @param {string} title
 * @param {string[]} lines
 */
export function notes(title, lines) {
  const list = () => h("ul", { class: "notes" }, ...lines.map((line) => h("li", {}, ...spoken(line))));
  if (lines.length <= 3) return lines.length > 0 && list();
  const folded = h("details", {}, h("summary", {}, title));
  folded.addEventListener("toggle", () => folded.append(list()), { once: true });
  return folded;
}
