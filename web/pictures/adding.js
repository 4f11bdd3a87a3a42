// Adds pictures to the picture folder, by button or by dropping them anywhere on the page.

/** @import { Contents } from "../types.js" */
/** @import { Settings } from "../form/settings.js" */
/** @import { Chosen } from "../uploads.js" */
/** @import { Gallery } from "./gallery.js" */
import { Failure, get, problemOf } from "../api.js";
import { part, showProblem } from "../dom.js";
import { chooseFiles, dropped, upload } from "../uploads.js";
import { lastPart } from "../words.js";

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
    const folder = String(settings.values().data || (await newFolder(chosen, settings)));
    settings.edit("data", folder);
    // The picture folder may have been named for this very folder, which is being added again.
    const top = onlyFolder(chosen);
    const isItself = top && [lastPart(folder), lastPart(folder).replace(/-\d+$/, "")].includes(top);
    const within = chosen.map(({ name, file }) => ({
      name: isItself ? name.slice(top.length + 1) : name,
      file,
    }));
    await upload(within, folder, settings.setup, status);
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
 * The name of the folder that holds all of `chosen`, if there is one.
 * @param {Chosen[]} chosen
 */
function onlyFolder(chosen) {
  const [top] = chosen[0].name.split("/");
  return chosen.every(({ name }) => name.startsWith(`${top}/`)) ? top : "";
}

/**
 * A free name for the picture folder, after the one folder or zip file that was added.
 * @param {Chosen[]} chosen
 * @param {Settings} settings
 */
async function newFolder(chosen, settings) {
  const zip = chosen.length === 1 ? /^(.*)\.zip$/i.exec(chosen[0].name)?.[1] : "";
  const wanted = (onlyFolder(chosen) || zip || "").replace(/^\.+/, "") || "pictures";
  const [root] = settings.setup.folders;
  /** @type {Contents} */
  const { entries } = await get("folder", { path: root });
  let name = wanted;
  for (let number = 2; entries.some((entry) => entry.name.toLowerCase() === name.toLowerCase()); number++)
    name = `${wanted}-${number}`;
  return settings.join(root, name);
}
