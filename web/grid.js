// The grid of prompts against steps, with the base model first.

/** @import { Column, Run } from "./types.js" */
import { address } from "./api.js";
import { button, find, h, part, render, say } from "./dom.js";
import { beyond, enlarge, MOVES } from "./viewer.js";
import { number, stepName } from "./words.js";

/** @param {Run} run */
export function showGrid(run) {
  const { columns, prompts, recommended } = run;
  const hint =
    prompts.length > 0 ? "The pictures appear as the run draws them." : "This run has no sample prompts.";
  say(part("grid-hint"), prompts.length > 0 && columns.length > 0 ? "" : hint);
  say(
    part("recommended"),
    recommended ? `Step ${number(recommended.step)} is recommended, as ${recommended.reason}.` : "",
  );
  part("recommended").hidden = !recommended;
  part("grid-frame").hidden = columns.length === 0;
  render(part("grid"), [columns, prompts], () => {
    const pictures = prompts.map((prompt, row) =>
      columns.map(({ step, samples }) => {
        const sample = samples[row];
        const source =
          sample && address(`runs/${run.id}/sample`, { name: sample[0], attempt: String(sample[1]) });
        return source ? { source, title: stepName(run, step), prompt } : null;
      }),
    );
    // The grid is one stop for Tab, and the arrow keys move within it.
    let hasStop = false;
    const rows = pictures.map((ofPrompt, row) => {
      const cells = ofPrompt.map((picture, column) => {
        if (!picture) return h("td", {}, h("div", { class: "blank" }));
        const image = h("img", {
          loading: "lazy",
          alt: `${picture.title}: ${picture.prompt}`,
          src: picture.source,
        });
        const attributes = { class: "picture", tabindex: hasStop ? -1 : 0, "data-key": `${row} ${column}` };
        hasStop = true;
        return h(
          "td",
          {},
          button(attributes, () => enlarge(pictures, row, column), image),
        );
      });
      return h("tr", {}, h("th", { scope: "row" }, h("div", { dir: "auto" }, prompts[row])), ...cells);
    });
    const head = columns.map((column) => {
      const name = stepName(run, column.step);
      const attributes = {
        "data-key": `save ${column.step}`,
        "aria-label": `Download ${name.toLowerCase()}`,
      };
      return h(
        "th",
        { scope: "col" },
        h("div", {}, name),
        ...scores(column),
        download(run, column, attributes, "Download"),
      );
    });
    return [h("thead", {}, h("tr", {}, prompts.length > 0 && h("td"), ...head)), h("tbody", {}, ...rows)];
  });
  part("grid").onkeydown = move;
}

/** @param {Column} column */
function scores({ score }) {
  if (!score) return [];
  const verdict = score.copying > score.copying_limit ? ", a copy" : "";
  const lines = [`Likeness ${score.likeness.toFixed(3)}`, `Copying ${score.copying.toFixed(3)}${verdict}`];
  return lines.map((line) => h("div", {}, h("small", {}, line)));
}

/** @param {KeyboardEvent} event */
function move(event) {
  const from = event.target instanceof HTMLButtonElement && event.target.dataset.key?.split(" ").map(Number);
  const by = MOVES[event.key];
  if (!from || !by) return;
  event.preventDefault();
  const rows = [...find("grid", HTMLTableElement).tBodies[0].rows];
  const cells = rows.map((row) => [...row.cells].slice(1).map((cell) => cell.querySelector("button")));
  const [row, column] = beyond(cells, from[0], from[1], by);
  cells[row][column]?.focus();
}

/**
 * A link to a step's save. A model that is a folder is named instead.
 * @param {Run} run
 * @param {Column} column
 * @param {Record<string, string>} attributes
 * @param {string} label
 */
export function download(run, { save, is_folder }, attributes, label) {
  if (!save) return null;
  if (is_folder) return h("small", {}, `In the folder ${save}`);
  return h(
    "a",
    { ...attributes, href: address(`runs/${run.id}/save`, { name: save }), download: save },
    label,
  );
}
