// A dialog for choosing a file or a folder among those that the server may use, or for sending one there.

/** @import { Contents, Entry, Setup } from "./types.js" */
import { get, problemOf } from "./api.js";
import { button, find, h, lines, part, render, say, showProblem } from "./dom.js";
import { chooseFiles, upload } from "./uploads.js";
import { count, naturally, number } from "./words.js";

const KINDS = {
  folder: "Folder",
  diffusers: "Model",
  weights: "Weights",
  picture: "Picture",
  config: "Config",
  other: "File",
};
/** For what is wanted, the kinds of entry that may be chosen. Any other folder opens. */
const CHOICES = {
  model: ["diffusers", "weights"],
  LoRA: ["weights"],
  picture: ["picture"],
  config: ["config"],
  folder: [],
  "file or folder": ["diffusers", "weights", "config", "other"],
};

/** @typedef {keyof typeof CHOICES} Wanted */

/**
 * A button that fills `field`. One that takes several paths gets another line.
 * @param {HTMLInputElement | HTMLTextAreaElement} field
 * @param {string} label
 * @param {Wanted} wants
 * @param {Setup} setup
 */
export function browseButton(field, label, wants, setup) {
  const browse = async () => {
    const typed = lines(field);
    const path = await pick(wants, typed.at(-1) ?? "", setup);
    if (!path) return;
    field.value = field instanceof HTMLInputElement ? path : [...new Set([...typed, path])].join("\n");
    field.dispatchEvent(new Event("change", { bubbles: true }));
  };
  return button({ "data-browse": field.id, "aria-label": `Browse: ${label}` }, browse, "Browse");
}

/**
 * @param {Wanted} wants
 * @param {string} start
 * @param {Setup} setup
 * @returns {Promise<string | null>} `null` if nothing is chosen.
 */
export async function pick(wants, start, setup) {
  const dialog = find("picker", HTMLDialogElement);
  const list = part("picker-list");
  const use = part("picker-use");
  const send = part("picker-upload");
  const closing = new AbortController();
  const { signal } = closing;
  /** @type {string[]} */
  const choices = CHOICES[wants];
  let here = "";

  /** @param {Entry} entry */
  const row = ({ name, path, kind }) => {
    const act = () => (choices.includes(kind) ? dialog.close(path) : open(path));
    return h("li", {}, button({}, act, h("span", {}, name), h("small", {}, KINDS[kind])));
  };

  /** @param {Contents} contents */
  const show = (contents) => {
    if (signal.aborted) return;
    const { path, parent, entries } = contents;
    const order = Object.keys(KINDS);
    const shown = entries.filter(({ kind }) => ["folder", "diffusers", ...choices].includes(kind));
    if (path)
      shown.sort((a, b) => order.indexOf(a.kind) - order.indexOf(b.kind) || naturally(a.name, b.name));
    const up = button({}, () => open(parent ?? ""), "↑ Up");
    list.replaceChildren(...(path ? [h("li", {}, up)] : []), ...shown.map(row));
    here = path ?? "";
    say(part("picker-path"), path ?? "The folders that lorakiln serve was given");
    say(part("picker-count"), path && wants === "folder" ? pictureCount(contents) : "");
    use.hidden = !wants.includes("folder") || !path;
    send.hidden = !path;
    showProblem(part("picker-problem"), null);
    list.querySelector("button")?.focus();
  };

  /** @param {string} path */
  const contents = (path) => get("folder", { path, pictures: String(wants === "picture"), files: "true" });

  /** @param {string} path */
  const open = (path) =>
    contents(path).then(show, (error) => showProblem(part("picker-problem"), problemOf(error)));

  use.addEventListener("click", () => dialog.close(here), { signal });
  send.addEventListener(
    "click",
    () =>
      chooseFiles(wants === "folder" ? { webkitdirectory: true } : { multiple: true }, async (chosen) => {
        await upload(chosen, here, setup, part("picker-status"));
        open(here);
      }),
    { signal },
  );
  say(part("picker-title"), `Choose a ${wants}`);
  say(send, wants === "folder" ? "Upload a folder" : "Upload files");
  render(part("picker-status"), null, () => []);
  list.replaceChildren();
  dialog.returnValue = "";
  dialog.showModal();
  const closed = new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  const near = wants === "folder" ? start : start.replace(/[\\/][^\\/]*$/, "");
  await contents(near).then(show, () => open(""));
  await closed;
  closing.abort();
  return dialog.returnValue || null;
}

/** @param {Contents} contents */
function pictureCount({ pictures, pictures_below, has_more_below }) {
  const below = `, and ${has_more_below ? "at least " : ""}${number(pictures_below)} in subfolders`;
  return `${count(pictures, "picture")} here${pictures_below > 0 ? below : ""}`;
}
