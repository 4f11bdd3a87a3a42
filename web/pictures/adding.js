// Adds pictures to the picture folder, by button or by dropping them anywhere on the page.

/** @import { Contents } from "../types.js" */
/** @import { Settings } from "../form/settings.js" */
/** @import { Chosen } from "../uploads.js" */
/** @import { Gallery } from "./gallery.js" */
import { Failure, get, problemOf } from "../api.js";
import { part, showProblem } from "../dom.js";
import { chooseFiles, dropped, upload } from "../uploads.js";

/**
 * @param {Settings} settings
 * @param {Gallery} gallery
 * @param {() => void} onFolderChosen
 * @param {AbortSignal} signal
 */
export function listenForPictures(settings, gallery, onFolderChosen, signal) {
  const [card, status, problems] = ["pictures", "upload-status", "upload-problem"].map(part);
  let last = Promise.resolve();
  let waiting = 0;

  /** @param {Chosen[]} chosen */
  const send = async (chosen) => {
    if (chosen.length === 0)
      throw new Failure(
        { message: "that holds no files", remedy: "add pictures, a folder of them or a zip file" },
        400,
      );
    card.scrollIntoView({ block: "nearest" });
    let folder = String(settings.values().data ?? "");
    if (!folder) {
      [folder, chosen] = await newFolder(chosen, settings);
      settings.edit("data", folder);
    }
    await upload(chosen, folder, settings.setup, status);
    onFolderChosen();
    await gallery.load();
  };
  /** Files that are added meanwhile wait their turn. @param {Chosen[] | Promise<Chosen[]>} chosen */
  const add = (chosen) => {
    waiting++;
    last = last.then(async () => {
      showProblem(
        problems,
        await Promise.resolve(chosen)
          .then(send)
          .then(() => null, problemOf),
      );
      waiting--;
    });
  };

  part("add-files").addEventListener("click", () => chooseFiles({ multiple: true }, add));
  part("add-folder").addEventListener("click", () => chooseFiles({ webkitdirectory: true }, add));
  addEventListener("beforeunload", (event) => waiting > 0 && event.preventDefault());
  for (const type of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
    const handle = (/** @type {DragEvent} */ event) => {
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dropping", type === "dragover");
      if (type === "drop") add(dropped(event.dataTransfer));
    };
    addEventListener(type, handle, { signal });
  }
}

/**
 * A free name for the picture folder, after the one folder or zip file that was added, and the files within it.
 * @param {Chosen[]} chosen
 * @param {Settings} settings
 * @returns {Promise<[string, Chosen[]]>}
 */
async function newFolder(chosen, settings) {
  const [top] = chosen[0].name.split("/");
  const isFolder = chosen.every(({ name }) => name.startsWith(`${top}/`));
  const isZip = chosen.length === 1 && /\.zip$/i.test(top);
  const wanted = (isFolder || isZip ? top.replace(/^\.+|\.zip$/gi, "") : "") || "pictures";
  const [root] = settings.setup.folders;
  /** @type {Contents} */
  const { entries } = await get("folder", { path: root });
  let name = wanted;
  for (let number = 2; entries.some((entry) => entry.name.toLowerCase() === name.toLowerCase()); number++)
    name = `${wanted}-${number}`;
  const within = chosen.map(({ name, file }) => ({
    name: isFolder ? name.slice(top.length + 1) : name,
    file,
  }));
  return [settings.join(root, name), within];
}
