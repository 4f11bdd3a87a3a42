// A dialog for choosing a model, a picture or a folder among those that the server may use.

/** @import { Contents, Entry } from "./types.js" */
import { get, problemOf } from "./api.js";
import { button, find, h, lines, part, say, showProblem } from "./dom.js";
import { count } from "./words.js";

const KINDS = { folder: "Folder", diffusers: "Model", weights: "Weights", picture: "Picture" };
/** For what is wanted, the kinds of entry that may be chosen. Any other folder opens. */
const CHOICES = { model: ["diffusers", "weights"], LoRA: ["weights"], picture: ["picture"], folder: [] };

/**
 * Makes each Browse button in `form` fill its field. One that takes several paths gets another line.
 * @param {Element} form
 * @param {() => void} onChosen
 */
export function listenForBrowsing(form, onChosen) {
  for (const browse of form.querySelectorAll("[data-browse]")) {
    const field = part(browse.getAttribute("data-browse") ?? "");
    if (!(field instanceof HTMLInputElement || field instanceof HTMLTextAreaElement)) continue;
    browse.addEventListener("click", async () => {
      const typed = lines(field);
      const wants = /** @type {keyof typeof CHOICES} */ (field.dataset.wants);
      const path = await pick(wants, typed.at(-1) ?? "");
      if (!path) return;
      field.value = field instanceof HTMLInputElement ? path : [...new Set([...typed, path])].join("\n");
      onChosen();
    });
  }
}

/**
 * @param {keyof typeof CHOICES} wants
 * @param {string} start
 * @returns {Promise<string | null>} `null` if nothing is chosen.
 */
async function pick(wants, start) {
  const dialog = find("picker", HTMLDialogElement);
  const list = part("picker-list");
  const use = find("picker-use", HTMLButtonElement);

  /** @type {string[]} */
  const choices = CHOICES[wants];

  /** @param {Entry} entry */
  const row = ({ name, path, kind }) => {
    const act = () => (choices.includes(kind) ? dialog.close(path) : open(path));
    return h("li", {}, button({}, act, h("span", {}, name), h("small", {}, KINDS[kind])));
  };

  /** @param {Contents} contents */
  const show = ({ path, parent, pictures, entries }) => {
    const shown = entries.filter(({ kind }) => ["folder", "diffusers", ...choices].includes(kind));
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
    use.hidden = wants !== "folder" || !path;
    use.onclick = () => dialog.close(path ?? "");
    showProblem(part("picker-problem"), null);
    list.querySelector("button")?.focus();
  };

  /** @param {string} path */
  const contents = (path) => get("folder", wants === "picture" ? { path, pictures: "true" } : { path });

  /** @param {string} path */
  const open = (path) =>
    contents(path).then(show, (error) => showProblem(part("picker-problem"), problemOf(error)));

  say(part("picker-title"), `Choose a ${wants}`);
  list.replaceChildren();
  dialog.returnValue = "";
  dialog.showModal();
  const closed = new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  const near = wants === "folder" ? start : start.replace(/[\\/][^\\/]*$/, "");
  await contents(near).then(show, () => open(""));
  await closed;
  return dialog.returnValue || null;
}
