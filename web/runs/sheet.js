// A sheet of pictures over a run's saves, strengths, prompts and seeds, as `sample --grid` draws it.

/** @import { Run } from "../types.js" */
/** @import { Tasks } from "../tasks.js" */
import { address, Failure } from "../api.js";
import { labelled } from "../dialog.js";
import { action, find, h, lines, onSubmit, part, render } from "../dom.js";
import { number } from "../words.js";

/**
 * @param {string} id
 * @param {Tasks} tasks
 */
export function listenForSheets(id, tasks) {
  const draw = action(part("sheet-problem"), async () => {
    const boxes = [...part("sheet-saves").querySelectorAll("input")];
    const saves = boxes.filter(({ checked }) => checked).map(({ value }) => value);
    if (boxes.length > 0 && saves.length === 0)
      throw new Failure({ message: "no save is chosen", remedy: "tick one or more" }, 400);
    const prompts = lines(find("sheet-prompts", HTMLTextAreaElement));
    const strengths = numbers("sheet-strengths", /^-?\d*\.?\d+$/, "0.5, 0.8, 1");
    const seeds = numbers("sheet-seeds", /^\d{1,9}$/, "1, 2");
    // Without names, the sheet has every save, and is labelled with their steps.
    await tasks.start(`runs/${id}/grid`, {
      saves: saves.length < boxes.length ? saves : [],
      strengths,
      prompts,
      seeds,
    });
  });
  onSubmit("sheet-form", () => part("sheet-draw").ariaDisabled || draw());
}

/**
 * @param {string} id
 * @param {RegExp} pattern
 * @param {string} example
 */
function numbers(id, pattern, example) {
  const { value, labels } = find(id, HTMLInputElement);
  // The comma in "0,5" may be meant as a point, so only one with a space after it parts two numbers.
  const words = value.split(/[,;]?\s+|[,;]$/).filter(Boolean);
  if (words.every((word) => pattern.test(word))) return words.map(Number);
  const remedy = `give numbers with a space between them, such as ${example}`;
  throw new Failure({ message: `“${labels?.[0].textContent}” cannot be ${value}`, remedy }, 400);
}

/** @param {Run} run */
export function offerSheet({ columns, full }) {
  const list = part("sheet-saves");
  const saves = columns.filter(({ save }) => save);
  part("sheet-card").hidden = saves.length === 0;
  find("sheet-strengths", HTMLInputElement).disabled = full;
  // A whole model's saves cannot be named one by one.
  list.hidden = full;
  const unticked = [...list.querySelectorAll("input")]
    .filter(({ checked }) => !checked)
    .map(({ value }) => value);
  render(
    list,
    saves.map(({ save }) => save),
    () => [
      h("legend", {}, "Saves"),
      ...saves
        .filter(() => !full)
        .map(({ save, step }) => {
          const box = h("input", {
            type: "checkbox",
            value: String(save),
            "data-key": step,
            checked: !unticked.includes(String(save)),
          });
          return labelled(`Step ${number(step)}`, box);
        }),
    ],
  );
}

/**
 * @param {Run} run
 * @param {Tasks} tasks
 */
export function showSheet({ identity }, tasks) {
  const task = tasks.of("grid", identity);
  part("sheet-draw").ariaDisabled = task?.is_running ? "true" : null;
  tasks.show(part("sheet"), task, ({ number }) => {
    const source = address(`tasks/${number}`);
    const image = h("img", { src: source, alt: "The grid, with its labels" });
    return [
      h("div", { class: "sheet", tabindex: 0 }, image),
      h(
        "p",
        { class: "tools" },
        h("a", { href: source, target: "_blank" }, "Open it at full size"),
        h("a", { href: source, download: "grid.png" }, "Download the grid"),
      ),
    ];
  });
}
