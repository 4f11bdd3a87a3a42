// A dialog for choosing a model or a folder among those that the server may use.

/** @import { Contents, Entry } from "./types.js" */
import { get, problemOf } from "./api.js";
import { button, find, h, part, say, showProblem } from "./dom.js";
import { count } from "./words.js";

const KINDS = { folder: "Folder", diffusers: "Model", weights: "Weights" };

/**
 * @param {"model" | "folder"} wants
 * @param {string} start
 * @returns {Promise<string | null>} `null` if nothing is chosen.
 */
export async function pick(wants, start) {
  const dialog = find("picker", HTMLDialogElement);
  const list = part("picker-list");
  const use = find("picker-use", HTMLButtonElement);

  /** @param {Entry} entry */
  const row = ({ name, path, kind }) => {
    const act = () => (wants === "model" && kind !== "folder" ? dialog.close(path) : open(path));
    return h("li", {}, button({}, act, h("span", {}, name), h("small", {}, KINDS[kind])));
  };

  /** @param {Contents} contents */
  const show = ({ path, parent, pictures, entries }) => {
    const shown = entries.filter(({ kind }) => wants === "model" || kind !== "weights");
    list.replaceChildren(...shown.map(row));
    if (path)
      list.prepend(
        h(
          "li",
          {},
          button({}, () => open(parent ?? ""), "↑ Up"),
        ),
      );
    say(part("picker-path"), path ?? "The folders that lorakiln serve was given");
    say(part("picker-count"), path && wants === "folder" ? `${count(pictures, "picture")} here` : "");
    use.hidden = wants === "model" || !path;
    use.onclick = () => dialog.close(path ?? "");
    showProblem(part("picker-problem"), null);
    list.querySelector("button")?.focus();
  };

  /** @param {string} path */
  const open = (path) =>
    get("folder", { path }).then(show, (error) => showProblem(part("picker-problem"), problemOf(error)));

  say(part("picker-title"), wants === "model" ? "Choose a model" : "Choose a folder");
  list.replaceChildren();
  dialog.returnValue = "";
  dialog.showModal();
  const closed = new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  const near = wants === "model" ? start.replace(/[\\/][^\\/]*$/, "") : start;
  await get("folder", { path: near }).then(show, () => open(""));
  await closed;
  return dialog.returnValue || null;
}
