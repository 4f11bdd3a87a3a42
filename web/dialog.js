// A question in a dialog of its own.

/** @import { Child } from "./dom.js" */
import { action, button, h } from "./dom.js";

/**
 * @typedef {object} Answer
 * @property {string} label
 * @property {() => unknown} [work] The dialog closes once this has succeeded.
 * @property {boolean} [isPrimary] Enter in a field chooses it.
 */

/**
 * @param {string} title
 * @param {Child[]} content
 * @param {Answer[]} answers
 * @returns {Promise<string>} The label of the answer that closed it, or nothing if it was cancelled.
 */
export function ask(title, content, answers) {
  const problems = h("div", { role: "alert" });
  const dialog = h("dialog", { class: "question", "aria-label": title });
  const choose = action(problems, async (/** @type {Answer} */ { label, work }) => {
    await work?.();
    dialog.close(label);
  });
  const buttons = answers.map((answer) =>
    answer.isPrimary
      ? h("button", { type: "submit", class: "primary" }, answer.label)
      : button({}, () => choose(answer), answer.label),
  );
  const cancel = button(
    { autofocus: !answers.some(({ isPrimary }) => isPrimary) },
    () => dialog.close(""),
    "Cancel",
  );
  const actions = h("div", { class: "actions" }, ...buttons, cancel);
  const form = h("form", { autocomplete: "off" }, h("h2", {}, title), ...content, problems, actions);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const primary = answers.find(({ isPrimary }) => isPrimary);
    if (primary) choose(primary);
  });
  dialog.append(form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue);
    });
  });
}

/**
 * @param {string} label
 * @param {HTMLElement} control
 */
export function labelled(label, control) {
  const isCheck = control instanceof HTMLInputElement && control.type === "checkbox";
  return isCheck
    ? h("label", { class: "check" }, control, label)
    : h("label", { class: "field" }, label, control);
}
