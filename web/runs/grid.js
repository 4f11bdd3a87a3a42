// The grid of prompts against steps, with the base model first.

/** @import { Column, Run } from "../types.js" */
/** @import { Rows, Shown } from "../viewer.js" */
import { address, RECONNECTED, whyMissing } from "../api.js";
import { button, h, part, render, say } from "../dom.js";
import { beyond, enlarge, MOVES, offerPictures } from "../viewer.js";
import { number, stepName } from "../words.js";
import { download } from "./downloads.js";

/** @type {Rows} */
let pictures = [];

/** The grid is one stop for Tab, which is where the keyboard last was. The arrow keys move within it. */
export function listenToGrid() {
  const grid = part("grid");
  const keyOf = (/** @type {Event} */ { target }) =>
    (target instanceof HTMLButtonElement && target.dataset.key) || "";
  grid.addEventListener("focusin", (event) => {
    if (!keyOf(event)) return;
    grid.dataset.stop = keyOf(event);
    placeStop(grid);
  });
  grid.addEventListener("keydown", (event) => {
    const by = MOVES[event.key];
    if (!by || !keyOf(event)) return;
    event.preventDefault();
    const next = beyond(pictures, keyOf(event), by);
    [...grid.querySelectorAll("button")].find(({ dataset }) => dataset.key === next?.key)?.focus();
  });
}

/** @param {HTMLElement} grid */
function placeStop(grid) {
  const cells = [...grid.querySelectorAll("button")];
  const stop = cells.find(({ dataset }) => dataset.key === grid.dataset.stop) ?? cells[0];
  for (const cell of cells) cell.tabIndex = cell === stop ? 0 : -1;
}

/** @param {Run} run */
export function showGrid(run) {
  const { columns, prompts, recommended } = run;
  const hint =
    prompts.length > 0 ? "The pictures appear as the run draws them." : "This run has no sample prompts.";
  say(part("grid-hint"), prompts.length > 0 && columns.length > 0 ? "" : hint);
  const advised = columns.find(({ step }) => step === recommended?.step);
  render(part("recommended"), [recommended, advised?.save], () => [
    recommended && `Step ${number(recommended.step)} is recommended, as ${recommended.reason}. `,
    advised && download(run, advised, {}, `Download the recommended step ${number(advised.step)}`),
  ]);
  part("recommended").hidden = !recommended;
  part("grid-frame").hidden = columns.length === 0;

  const gaps = columns.map((column) => column.samples.includes(null) && whyAbsent(run, column));
  render(part("grid"), [run.identity, columns, prompts, gaps, recommended], () => {
    pictures = prompts.map((_, row) => columns.map((column) => sampleOf(run, column, row)));
    offerPictures("grid", pictures);
    const rows = pictures.map((ofPrompt, row) => promptRow(prompts[row], ofPrompt, gaps));
    const head = columns.map((column) =>
      h(
        "th",
        { scope: "col", class: column === advised && "advised" },
        h("div", {}, stepName(run, column.step)),
        ...scores(column),
        download(
          run,
          column,
          { "data-key": `save ${column.step}`, "aria-label": `Download step ${number(column.step)}` },
          "Download",
        ),
      ),
    );
    return [h("thead", {}, h("tr", {}, prompts.length > 0 && h("td"), ...head)), h("tbody", {}, ...rows)];
  });
  placeStop(part("grid"));
}

/**
 * @param {string} prompt
 * @param {(Shown | null)[]} ofPrompt
 * @param {(string | false)[]} gaps For each column, what is said in place of a missing picture.
 */
export function promptRow(prompt, ofPrompt, gaps) {
  const cells = ofPrompt.map((picture, place) =>
    h("td", {}, picture ? cell("grid", picture) : h("div", { class: "blank" }, gaps[place])),
  );
  return h("tr", {}, h("th", { scope: "row" }, h("div", { dir: "auto" }, prompt)), ...cells);
}

/**
 * @param {Run} run
 * @param {Column | undefined} column
 * @param {number} row
 * @returns {Shown | null}
 */
export function sampleOf(run, column, row) {
  const sample = column?.samples[row];
  if (!sample) return null;
  const source = address(`runs/${run.id}/sample`, {
    name: sample[0],
    attempt: `${run.identity}-${sample[1]}`,
  });
  return {
    key: `${row} ${column.step}`,
    source,
    title: stepName(run, column.step),
    prompt: run.prompts[row],
  };
}

/**
 * A picture that is enlarged when it is pressed, or says why it cannot be shown.
 * @param {string} set The id of the element that holds it.
 * @param {Shown} picture
 */
export function cell(set, { key, source, title, prompt }) {
  const image = h("img", { loading: "lazy", alt: `${title}: ${prompt}`, src: source });
  const element = button({ class: "picture", "data-key": key }, () => enlarge(set, key), image);
  image.addEventListener("error", async () => {
    const isGone = (await whyMissing(source))?.message.startsWith("there is no such");
    element.replaceChildren(
      h("div", { class: "blank" }, isGone ? "Its file is gone" : "It could not be loaded"),
    );
    addEventListener(RECONNECTED, () => element.replaceChildren(Object.assign(image, { src: source })), {
      once: true,
    });
  });
  return element;
}

/**
 * Why a step lacks some of its pictures.
 * @param {Run} run
 * @param {Column} column
 */
function whyAbsent({ state, step, notes, task }, column) {
  const isLatest = column.step === step;
  if (notes.some(({ text }) => text.startsWith(`no sample pictures for step ${column.step}:`)))
    return "It could not be drawn. See What happened.";
  if (isLatest && task && ["running", "stopping"].includes(state)) return "Drawing…";
  if (isLatest && ["stopped", "failed", "queued"].includes(state))
    return "The run stopped here. Any picture that is due comes when it goes on.";
  return column.samples.some(Boolean)
    ? "The run did not have this prompt then."
    : "This step was saved, and no pictures were due.";
}

/** @param {Column} column */
export function scores({ score }) {
  if (!score) return [];
  const verdict = score.copying > score.copying_limit ? ", a copy" : "";
  const lines = [`Likeness ${score.likeness.toFixed(3)}`, `Copying ${score.copying.toFixed(3)}${verdict}`];
  return lines.map((line) => h("p", {}, h("small", {}, line)));
}
