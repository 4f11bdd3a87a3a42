// The pictures as they will be cropped, a page at a time.

/** @import { Form, Picture, Survey } from "./types.js" */
import { inTurn, problemOf, send } from "./api.js";
import { find, h, notes, part, render, say, showProblem } from "./dom.js";
import { Tile } from "./tile.js";
import { count, number, sentence } from "./words.js";

const PAGE = 48;

export class Gallery {
  /** @param {AbortSignal} signal */
  constructor(signal) {
    this.signal = signal;
    /** @type {Form} */
    this.form = {};
    /** @type {Picture[]} */
    this.pictures = [];
    /** Those that the filters let through, as of when they were last changed. @type {string[]} */
    this.chosen = [];
    /** @type {Map<string, Tile>} */
    this.tiles = new Map();
    /** The tiles whose edits have not reached the disk, on any page. @type {Set<Tile>} */
    this.unsaved = new Set();
    this.page = 0;
    this.isStale = true;
    this.load = inTurn(() => this.fetch());
    this.filter = find("filter", HTMLSelectElement);
    this.search = find("search", HTMLInputElement);
    this.filter.addEventListener("change", () => this.choose());
    this.search.addEventListener("input", () => this.choose());
    part("page-back").addEventListener("click", () => this.turn(-1));
    part("page-on").addEventListener("click", () => this.turn(1));
    addEventListener("beforeunload", (event) => this.unsaved.size > 0 && event.preventDefault(), { signal });
  }

  /** @param {Form} form */
  show(form) {
    if (JSON.stringify(form) === JSON.stringify(this.form)) return;
    this.form = form;
    this.isStale = true;
    this.load();
  }

  /** Fails if an edited caption cannot be written. */
  async saved() {
    await Promise.all([...this.unsaved].map((tile) => tile.save()));
  }

  async fetch() {
    if (this.signal.aborted) return;
    const form = this.form;
    const gallery = part("gallery");
    const problems = part("gallery-problem");
    part("pictures").hidden = !form.data;
    if (!form.data) return;
    if (this.pictures.length === 0) say(part("gallery-summary"), "Reading the folder…");
    try {
      /** @type {Survey} */
      const survey = await send("pictures", form);
      if (this.signal.aborted || form !== this.form) return;
      showProblem(problems, null);
      gallery.hidden = false;
      this.describe(survey);
      // An edited caption must not make its picture vanish from under the cursor.
      if (this.isStale) this.choose();
      else this.turn(0);
      this.isStale = false;
    } catch (error) {
      if (this.signal.aborted) return;
      showProblem(problems, problemOf(error));
      say(part("gallery-summary"), "");
      gallery.hidden = true;
    }
  }

  /** @param {Survey} survey */
  describe({ pictures, skipped, notices, resolution, has_model }) {
    this.pictures = pictures;
    /** @type {Map<string, number>} */
    const kinds = new Map();
    for (const kind of pictures.flatMap(kindsOf)) kinds.set(kind, (kinds.get(kind) ?? 0) + 1);
    const buckets = [...kinds].filter(([kind]) => kind.includes("×")).sort(([, a], [, b]) => b - a);
    const others = [...kinds].filter(([kind]) => !kind.includes("×")).sort(([a], [b]) => b.localeCompare(a));
    const guess = has_model ? "" : ", until a model says otherwise";
    const warned = kinds.get("With warnings");
    say(
      part("gallery-summary"),
      `${count(pictures.length, "picture")} in ${count(buckets.length, "bucket")}, at ${resolution} px${guess}.` +
        (warned ? ` ${number(warned)} with warnings.` : ""),
    );
    const wanted = this.filter.value;
    if (wanted && !kinds.has(wanted) && !this.isStale) others.push([wanted, 0]);
    render(this.filter, [others, buckets], () => [
      h("option", { value: "" }, "All pictures"),
      ...[...others, ...buckets].map(([kind, all]) =>
        h("option", { value: kind, selected: kind === wanted }, `${kind} (${number(all)})`),
      ),
    ]);
    render(part("gallery-notes"), [skipped, notices], () => [
      notes(
        `${count(skipped.length, "file")} left out`,
        skipped.map(({ file, cause }) => `${file} is left out, as it ${cause}.`),
      ),
      notes(count(notices.length, "note"), notices.map(sentence)),
    ]);
  }

  choose() {
    const kind = this.filter.value;
    const text = this.search.value.trim().toLowerCase();
    this.chosen = this.pictures
      .filter((picture) => !kind || kindsOf(picture).includes(kind))
      .filter((picture) => !text || `${picture.file}\n${picture.caption}`.toLowerCase().includes(text))
      .map((picture) => picture.path);
    this.page = 0;
    this.turn(0);
  }

  /** @param {number} by */
  turn(by) {
    const pages = Math.max(1, Math.ceil(this.chosen.length / PAGE));
    this.page = (this.page + by + pages) % pages;
    const first = this.page * PAGE;
    const wanted = new Set(this.chosen.slice(first, first + PAGE));
    const known = new Map([...this.tiles.values(), ...this.unsaved].map((tile) => [tile.picture.path, tile]));
    this.tiles = new Map();
    for (const picture of this.pictures.filter(({ path }) => wanted.has(path))) {
      const tile = known.get(picture.path) ?? new Tile(picture, this.unsaved, this.load);
      tile.show(picture);
      this.tiles.set(picture.path, tile);
    }
    render(part("tiles"), [...this.tiles.keys()], () => [...this.tiles.values()].map((tile) => tile.element));
    const range = `${number(first + 1)}–${number(first + wanted.size)} of ${number(this.chosen.length)}`;
    say(part("page-range"), wanted.size > 0 ? range : "None match");
    part("page-back").hidden = part("page-on").hidden = pages === 1;
  }
}

/**
 * What a picture can be filtered by.
 * @param {Picture} picture
 */
function kindsOf({ bucket, warnings, repeats, caption }) {
  const kinds = [bucket.join("×")];
  if (warnings.length > 0) kinds.push("With warnings");
  if (!caption) kinds.push("No caption of its own");
  if (repeats === 0) kinds.push("Held out");
  return kinds;
}
