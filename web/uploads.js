// Sends files from this computer to a folder of the server's, one after another.

/** @import { Arrival, Setup } from "./types.js" */
import { address, Failure, problemOf, settle } from "./api.js";
import { h, notes, render, showProblem } from "./dom.js";
import { showProgress } from "./tasks.js";
import { bytes, count, number } from "./words.js";

/** A file, and its path within what was chosen or dropped. @typedef {{ name: string, file: File }} Chosen */

/** The one hidden file that belongs with a folder's pictures. */
const CHOICES = ".lorakiln-pictures.json";
/** The files that speak of pictures, and so are sent after them. */
const TEXTS = /\.(txt|caption|lorakiln-pictures\.json)$/i;

/**
 * Has the browser ask for files.
 * @param {{ multiple?: boolean, webkitdirectory?: boolean }} options
 * @param {(chosen: Chosen[]) => unknown} take
 */
export function chooseFiles(options, take) {
  const input = Object.assign(h("input", { type: "file" }), options);
  input.addEventListener("change", () =>
    take([...(input.files ?? [])].map((file) => ({ name: file.webkitRelativePath || file.name, file }))),
  );
  input.click();
}

/**
 * All that was dropped, with what its folders hold.
 * @param {DataTransfer} transfer
 */
export async function dropped(transfer) {
  // The items are gone once the event is over, so they are taken before anything is awaited.
  const items = [...transfer.items].map((item) => item.webkitGetAsEntry() ?? item.getAsFile());
  /** @type {(item: FileSystemEntry | File | null) => Promise<Chosen[]>} */
  const unfold = async (item) => {
    if (!item) return [];
    if (item instanceof File) return [{ name: item.name, file: item }];
    if (item.isFile) {
      const file = await new Promise((...both) => /** @type {FileSystemFileEntry} */ (item).file(...both));
      return [{ name: item.fullPath.slice(1), file }];
    }
    const reader = /** @type {FileSystemDirectoryEntry} */ (item).createReader();
    /** @type {Chosen[][]} */
    const all = [];
    for (;;) {
      /** @type {FileSystemEntry[]} */
      const some = await new Promise((...both) => reader.readEntries(...both));
      if (some.length === 0) return all.flat();
      all.push(...(await Promise.all(some.map(unfold))));
    }
  };
  return (await Promise.all(items.map(unfold))).flat();
}

/**
 * Shows its progress in `status`, and then what became of the files.
 * @param {Chosen[]} chosen
 * @param {string} folder
 * @param {Setup} setup
 * @param {Element} status
 */
export async function upload(chosen, folder, setup, status) {
  const job = Date.now();
  const cancelled = new AbortController();
  const total = chosen.reduce((sum, { file }) => sum + file.size, 0);
  /** @type {Arrival[]} */
  const arrivals = [];
  /** The pictures that had to take another name, with and without their extensions. @type {Map<string, string>} */
  const renamed = new Map();
  const queue = chosen.toSorted((a, b) => Number(TEXTS.test(a.name)) - Number(TEXTS.test(b.name)));
  let sent = 0;
  let done = 0;
  let problem = null;
  for (const { name, file } of queue) {
    const show = (/** @type {number} */ loaded) => {
      const words = `Sending file ${number(done + 1)} of ${number(queue.length)}: ${bytes(sent + loaded)} of ${bytes(total)}`;
      showProgress(status, job, words, { done: sent + loaded, total }, () => cancelled.abort());
    };
    const [stem, ending] = split(name);
    const wanted = TEXTS.test(name) ? (renamed.get(stem) ?? stem) + ending : name;
    show(0);
    try {
      const isStale = name.endsWith(CHOICES) && renamed.size > 0;
      const own = isStale
        ? refusal(name, "names pictures that had to take other names")
        : await put(folder, wanted, file, setup, show, cancelled.signal);
      const { stored } = own.find((arrival) => arrival.name === name) ?? {};
      if (stored && stored !== name) renamed.set(stem, split(stored)[0]).set(name, stored);
      for (const arrival of own) arrivals.push(arrival);
    } catch (error) {
      const left = `${count(queue.length - done, "file")} not sent. Add them all again, and only those are stored`;
      const { message, remedy } = problemOf(error);
      problem = cancelled.signal.aborted
        ? { message: "it was called off", remedy: left }
        : { message, remedy: `${remedy}. ${left}` };
      break;
    }
    sent += file.size;
    done++;
  }
  const problems = h("div");
  showProblem(problems, problem);
  render(status, [job], () => [...summary(arrivals), problems]);
}

/**
 * @param {string} name
 * @param {string} cause
 * @returns {Arrival[]}
 */
function refusal(name, cause) {
  return [{ name, stored: null, is_new: false, cause }];
}

/** @param {string} name */
function split(name) {
  const ending = /\.[^./]*$/.exec(name)?.[0] ?? "";
  return [name.slice(0, name.length - ending.length), ending];
}

/**
 * @param {string} folder
 * @param {string} name
 * @param {File} file
 * @param {Setup} setup
 * @param {(loaded: number) => void} onProgress
 * @param {AbortSignal} signal
 * @returns {Promise<Arrival[]>} It fails only if no other file could be sent either.
 */
async function put(folder, name, file, setup, onProgress, signal) {
  const refused = (/** @type {string} */ cause) => refusal(name, cause);
  // The server knows all this too, but a browser that is still sending does not hear it.
  const limit = setup.upload_limits[split(name)[1].slice(1).toLowerCase()];
  const isHidden = name.split("/").some((part) => /^\.|^__MACOSX$/.test(part) && part !== CHOICES);
  if (isHidden) return refused("is hidden");
  if (limit === undefined) return refused("is no picture, caption, config, zip file or file of weights");
  if (file.size > limit) return refused(`is larger than such a file may be, ${bytes(limit)}`);

  signal.throwIfAborted();
  // `fetch` does not tell how much it has sent.
  const request = new XMLHttpRequest();
  const abort = () => request.abort();
  request.open("PUT", address("upload", { folder, name }));
  request.setRequestHeader("Content-Type", "application/octet-stream");
  request.responseType = "json";
  request.upload.addEventListener("progress", ({ loaded }) => onProgress(loaded));
  signal.addEventListener("abort", abort);
  request.send(file);
  await new Promise((resolve) => request.addEventListener("loadend", resolve));
  signal.removeEventListener("abort", abort);
  signal.throwIfAborted();
  try {
    return settle(request.status === 200, request.status, request.response);
  } catch (error) {
    const isOfFile = error instanceof Failure && error.status === 400 && name.toLowerCase().endsWith(".zip");
    if (!isOfFile) throw error;
    return refused(`cannot be unpacked: ${error.message}; ${error.remedy}`);
  }
}

/** @param {Arrival[]} arrivals */
function summary(arrivals) {
  const added = arrivals.filter(({ is_new }) => is_new);
  const known = arrivals.filter(({ stored, is_new }) => stored && !is_new);
  const remarks = [
    ...added
      .filter(({ name, stored }) => name !== stored)
      .map(({ name, stored }) => `\`${name}\` is stored as \`${stored}\`, as its name was taken`),
    ...arrivals
      .filter(({ cause }) => cause)
      .map(({ name, cause }) => `\`${name}\` was not added, as it ${cause}`),
  ];
  const rest = known.length > 0 ? ` ${count(known.length, "file")} had been added before.` : "";
  return [
    h("p", {}, `Added ${count(added.length, "file")}.${rest}`),
    notes(`${count(remarks.length, "file")} renamed or not added`, remarks),
  ];
}
