// One picture enlarged, with a way to its neighbours. The browser's Back button closes it too.

import { find, part, say } from "./dom.js";

/** `key` is the `data-key` of its button. @typedef {{ key: string, source: string, title: string, prompt: string }} Shown */
/** @typedef {(Shown | null)[][]} Rows */

/** Rows and columns. @type {Record<string, [number, number] | undefined>} */
export const MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

const dialog = find("viewer", HTMLDialogElement);
/** Each set of pictures as it is now. @type {Map<string, Rows>} */
const sets = new Map();
let set = "";
let key = "";
/** Whether the viewer's own entry in the history is being left. */
let isLeaving = false;

/**
 * The nearest picture in a direction from the one that has `from` as its key.
 * @param {Rows} rows
 * @param {string} from
 * @param {[number, number]} by
 */
export function beyond(rows, from, [down, across]) {
  const row = rows.findIndex((cells) => cells.some((cell) => cell?.key === from));
  const column = rows[row]?.findIndex((cell) => cell?.key === from) ?? 0;
  for (let [y, x] = [row + down, column + across]; rows[y]?.[x] !== undefined; y += down, x += across) {
    if (rows[y][x]) return rows[y][x];
  }
  return null;
}

/**
 * Tells the viewer of the pictures in the element `id`, which grow while a run goes on.
 * @param {string} id
 * @param {Rows} rows
 */
export function offerPictures(id, rows) {
  sets.set(id, rows);
  if (dialog.open && id === set) show();
}

/**
 * @param {string} id
 * @param {string} first The key of the picture to begin with.
 */
export function enlarge(id, first) {
  set = id;
  key = first;
  show();
  dialog.showModal();
  if (!isLeaving) history.pushState({ isViewer: true }, "");
}

function show() {
  const rows = sets.get(set) ?? [];
  const picture = rows.flat().find((cell) => cell?.key === key);
  if (!picture) return;
  const image = find("viewer-picture", HTMLImageElement);
  if (image.getAttribute("src") !== picture.source) image.src = picture.source;
  image.alt = picture.prompt;
  say(part("viewer-title"), picture.title);
  say(part("viewer-prompt"), picture.prompt);
  for (const arrow of dialog.querySelectorAll("[data-move]")) {
    const by = MOVES[arrow.getAttribute("data-move") ?? ""];
    arrow.ariaDisabled = by && beyond(rows, key, by) ? null : "true";
  }
}

/** @param {string | null | undefined} name Of an arrow key. */
function move(name) {
  const by = MOVES[name ?? ""];
  if (by) key = beyond(sets.get(set) ?? [], key, by)?.key ?? key;
  show();
  return Boolean(by);
}

dialog.addEventListener("keydown", (event) => move(event.key) && event.preventDefault());
dialog.addEventListener("click", ({ target }) => {
  if (target === dialog) dialog.close();
  else if (target instanceof Element) move(target.getAttribute("data-move"));
});
dialog.addEventListener("close", () => {
  if (dialog.open) return;
  const cell = document.getElementById(set)?.querySelector(`[data-key="${CSS.escape(key)}"]`);
  if (cell instanceof HTMLElement) cell.focus();
  if (isLeaving || !history.state?.isViewer) return;
  isLeaving = true;
  history.back();
});
addEventListener("popstate", () => {
  // It may have been opened again meanwhile.
  if (isLeaving && dialog.open) history.pushState({ isViewer: true }, "");
  else dialog.close();
  isLeaving = false;
});
