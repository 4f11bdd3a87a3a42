// One picture enlarged, with a way to its neighbours.

import { find, part, say } from "./dom.js";

/** @typedef {{ source: string, title: string, prompt: string }} Shown */

/** Rows and columns. @type {Record<string, [number, number] | undefined>} */
export const MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

/**
 * The place of the next cell that is not empty, or this one's own if there is none.
 * @param {unknown[][]} cells
 * @param {number} row
 * @param {number} column
 * @param {[number, number]} by
 */
export function beyond(cells, row, column, [down, across]) {
  for (let [y, x] = [row + down, column + across]; cells[y]?.[x] !== undefined; y += down, x += across) {
    if (cells[y][x]) return [y, x];
  }
  return [row, column];
}

/**
 * @param {(Shown | null)[][]} pictures
 * @param {number} row
 * @param {number} column
 */
export function enlarge(pictures, row, column) {
  const dialog = find("viewer", HTMLDialogElement);
  const image = find("viewer-picture", HTMLImageElement);
  let place = [row, column];
  const show = () => {
    const picture = pictures[place[0]][place[1]];
    if (!picture) return;
    image.src = picture.source;
    image.alt = picture.prompt;
    say(part("viewer-title"), picture.title);
    say(part("viewer-prompt"), picture.prompt);
  };
  /** @param {[number, number]} by */
  const go = (by) => {
    place = beyond(pictures, place[0], place[1], by);
    show();
  };
  dialog.onkeydown = (event) => {
    const by = MOVES[event.key];
    if (!by) return;
    event.preventDefault();
    go(by);
  };
  dialog.onclick = ({ target }) => target === dialog && dialog.close();
  part("viewer-back").onclick = () => go([0, -1]);
  part("viewer-on").onclick = () => go([0, 1]);
  show();
  dialog.showModal();
}
