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
    const strengths = numbers("sheet-strengths", "Strengths", /^-?\d*\.?\d+$/, "0.5, 0.8, 1");
    const seeds = numbers("sheet-seeds", "Seeds", /^\d{1,9}$/, "1, 2");
    // Without names, the sheet has every save, and is labelled with their steps.
    await tasks.start(`runs/${id}/grid`, {
      saves: saves.length < boxes.length ? saves : [],
      strengths,
      prompts,
      seeds,
    });
  });
  onSubmit("sheet-form", () => tasks.of("grid", id)?.is_running || draw());
}

/**
 * @param {string} id
 * @param {string} label
 * @param {RegExp} pattern
 * @param {string} example
 */
function numbers(id, label, pattern, example) {
  const typed = find(id, HTMLInputElement).value;
  const words = typed.split(/[,;\s]+/).filter(Boolean);
  // In "0,5" the comma may be meant as a point.
  if (
    words.every((word) => pattern.test(word)) &&
    !(label === "Strengths" && /(^|[\s;])-?\d,\d(?![\d]*\.)\d*($|[\s;])/.test(typed))
  )
    return words.map(Number);
  throw new Failure(
    { message: `“${label}” cannot be ${typed}`, remedy: `give numbers such as ${example}` },
    400,
  );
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
 * @param {string} id
 * @param {Tasks} tasks
 */
export function showSheet(id, tasks) {
  tasks.show(part("sheet"), tasks.of("grid", id), ({ number }) => {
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
