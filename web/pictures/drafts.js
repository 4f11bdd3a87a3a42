// Captions that have been typed and have not reached the disk. The browser keeps each until it has,
// or until the user discards it, so none is lost with its tile, the view or the tab.

/** @import { Edit, Form, Problem, Written } from "../types.js" */
import { Failure, problemOf, send } from "../api.js";

/**
 * @typedef {object} Draft
 * @property {string} file The picture's name, as it is shown.
 * @property {Edit} edit
 * @property {Form} form The settings by which its folder is read.
 * @property {Problem | null} problem Why it could not be saved.
 * @property {boolean} isConflict Whether that is because its file has changed meanwhile.
 */

const PREFIX = "lorakiln-caption-1:";
/** The window gets this event when a draft has been saved, has failed or has been discarded. */
export const DRAFTS_CHANGED = "drafts-changed";
let writing = Promise.resolve();

/**
 * @param {string} picture
 * @returns {Draft | null}
 */
export function draftOf(picture) {
  return JSON.parse(localStorage.getItem(PREFIX + picture) ?? "null");
}

export function allDrafts() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  return keys.sort().flatMap((key) => draftOf(key.slice(PREFIX.length)) ?? []);
}

/** @param {Draft} draft */
export function keepDraft(draft) {
  localStorage.setItem(PREFIX + draft.edit.picture, JSON.stringify(draft));
}

/** @param {string} picture */
export function discardDraft(picture) {
  localStorage.removeItem(PREFIX + picture);
  dispatchEvent(new Event(DRAFTS_CHANGED));
}

/**
 * Writes a picture's draft, after any write that is under way.
 * @param {string} picture
 * @param {boolean} [insists] Whether it replaces a caption that has changed meanwhile.
 * @returns {Promise<string | null>} The caption, if it has been written.
 */
export function saveDraft(picture, insists = false) {
  const written = writing.then(() => write(picture, insists));
  writing = written.then(() => {});
  return written;
}

/** Returns how many could not be saved. */
export async function saveDrafts() {
  await Promise.all(allDrafts().map(({ edit }) => saveDraft(edit.picture)));
  return allDrafts().length;
}

/**
 * @param {string} picture
 * @param {boolean} insists
 */
async function write(picture, insists) {
  const draft = draftOf(picture);
  if (!draft) return null;
  const { caption: typed, is_whole, was } = draft.edit;
  const caption = (is_whole ? typed : typed.replace(/\s*[\r\n]\s*/g, " ")).trim();
  const isNeeded = caption !== was || draft.problem !== null;
  let failure = null;
  try {
    const edits = [{ ...draft.edit, caption, was: insists ? null : was }];
    /** @type {Written[]} */
    const [{ error, status = 0 }] = isNeeded
      ? await send("captions", { form: draft.form, edits }, "PUT")
      : [{}];
    if (error) throw new Failure(error, status);
  } catch (error) {
    const { message, remedy } = problemOf(error);
    failure = { problem: { message, remedy }, isConflict: error instanceof Failure && error.status === 409 };
  }

  // The user may have typed on, or discarded it.
  const now = draftOf(picture);
  if (now && failure) keepDraft({ ...now, ...failure });
  else if (now && now.edit.caption !== typed)
    keepDraft({ ...now, edit: { ...now.edit, was: caption }, problem: null, isConflict: false });
  else localStorage.removeItem(PREFIX + picture);
  // The tile that has asked for this hears of it first.
  setTimeout(() => dispatchEvent(new Event(DRAFTS_CHANGED)));
  return isNeeded && !failure ? caption : null;
}
