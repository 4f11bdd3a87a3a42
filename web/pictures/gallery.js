// The pictures as they will be cropped, a page at a time. It follows what happens in their folders.

/** @import { Crop, Form, Picture, Survey } from "../types.js" */
/** @import { Tasks } from "../tasks.js" */
import { Failure, inTurn, poll, problemOf, RECONNECTED, send } from "../api.js";
import { find, h, notes, part, render, say, showProblem } from "../dom.js";
import { count, naturally, number } from "../words.js";
import { showLeftOut, showStrayDrafts } from "./aside.js";
import { Bulk } from "./bulk.js";
import { DRAFTS_CHANGED, saveDrafts } from "./drafts.js";
import { findingsOf, listenForModels, showModels } from "./models.js";
import { Tile } from "./tile.js";

const PAGE = 48;
/** Looking for changes takes at most this share of the server's time, however large the folder. */
const WATCHING_SHARE = 0.1;

export class Gallery {
  /**
   * @param {Tasks} tasks
   * @param {(text: string) => string} reword Puts a message in the form's words.
   * @param {() => unknown} onCounted It is called when the same folders hold more or fewer pictures.
   * @param {AbortSignal} signal
   */
  constructor(tasks, reword, onCounted, signal) {
    this.tasks = tasks;
    this.reword = reword;
    this.onCounted = onCounted;
    this.signal = signal;
    /** @type {Form} */
    this.form = {};
    /** @type {Picture[]} */
    this.pictures = [];
    /** @type {Crop[]} */
    this.leftOut = [];
    /** These three are the survey's. */
    this.stamp = "";
    this.subject = "";
    this.separator = ",";
    this.findings = findingsOf(undefined);
    /** Those that the filters have let through since they were last changed. @type {Set<string>} */
    this.chosen = new Set();
    /** @type {Map<string, Tile>} */
    this.tiles = new Map();
    this.page = 0;
    this.isStale = true;
    this.nextLook = 0;
    this.load = inTurn(() => this.fetch());
    this.filter = find("filter", HTMLSelectElement);
    this.search = find("search", HTMLInputElement);
    this.bulk = new Bulk(this);
    this.listen();
  }

  listen() {
    const { signal } = this;
    this.filter.addEventListener("change", () => this.chooseAfresh());
    this.search.addEventListener("input", () => this.chooseAfresh());
    part("page-back").addEventListener("click", () => this.turn(-1));
    part("page-on").addEventListener("click", () => this.turn(1));
    listenForModels(this);
    this.tasks.listen(() => this.showTasks());
    addEventListener(DRAFTS_CHANGED, () => this.showDrafts(), { signal });
    addEventListener(RECONNECTED, () => saveDrafts().then(this.load), { signal });
    // Those that were left behind by a tab that was closed.
    saveDrafts();
    poll(() => this.watch(), signal);
  }

  /** @param {Form} form */
  show(form) {
    if (JSON.stringify(form) === JSON.stringify(this.form)) return;
    this.form = form;
    this.isStale = true;
    this.load();
  }

  hasFolder() {
    return Boolean(this.form.data || this.form.folders);
  }

  async watch() {
    const { form, stamp: known } = this;
    const began = performance.now();
    if (!this.hasFolder() || this.isStale || began < this.nextLook) return;
    const { stamp } = await send("pictures/stamp", form).catch((error) => ({
      stamp: problemOf(error).message,
    }));
    this.nextLook = began + (performance.now() - began) / WATCHING_SHARE;
    if (stamp === known || known !== this.stamp || form !== this.form) return;
    this.stamp = stamp;
    await this.load();
  }

  async fetch() {
    if (this.signal.aborted) return;
    const { form } = this;
    if (this.pictures.length === 0 && this.isStale) say(part("gallery-summary"), "Reading the folder…");
    /** @type {Survey | Failure | null} */
    const survey = this.hasFolder() ? await send("pictures", form).catch((error) => error) : null;
    if (this.signal.aborted || form !== this.form) return;
    // What is shown stays while the server is away, so that the user can go on typing.
    if (survey instanceof Failure && survey.status === 0 && !this.isStale) return;

    const before = this.pictures.length;
    const { message = "", remedy = "" } = survey instanceof Error ? problemOf(survey) : {};
    showProblem(
      part("gallery-problem"),
      message ? { message: this.reword(message), remedy: this.reword(remedy) } : null,
    );
    part("gallery").hidden = !survey || survey instanceof Error;
    if (survey && !(survey instanceof Error)) {
      this.take(survey);
    } else {
      Object.assign(this, { pictures: [], leftOut: [], subject: "" });
      say(part("gallery-summary"), "");
    }
    if (!this.isStale && this.pictures.length !== before) this.onCounted();
    if (this.isStale) Object.assign(this, { chosen: new Set(), page: 0 });
    this.showTasks();
    this.bulk.show();
    this.isStale = false;
  }

  /** @param {Survey} survey */
  take({ pictures, left_out, skipped, notices, resolution, has_model, stamp, subject, separator }) {
    // A folder may be listed at several resolutions.
    const each = new Map(pictures.toReversed().map((picture) => [picture.path, picture]));
    this.pictures = [...each.values()].reverse().sort((a, b) => naturally(a.file, b.file));
    Object.assign(this, { leftOut: left_out, stamp, subject, separator });

    const buckets = new Set(pictures.map(({ bucket }) => bucket.join())).size;
    const guess = has_model ? "" : ", until a model says otherwise";
    const warned = this.pictures.filter(({ warnings }) => warnings.length > 0).length;
    const held = this.pictures.filter(({ repeats }) => repeats === 0).length;
    const sentences = [
      `${count(each.size, "picture")} in ${count(buckets, "bucket")}, at ${resolution} px${guess}.`,
      warned > 0 && `${number(warned)} with warnings.`,
      held > 0 &&
        `${number(held)} held out: not trained on, but measured, to show when the run begins to learn the others by heart.`,
    ];
    say(part("gallery-summary"), sentences.filter(Boolean).join(" "));
    render(part("gallery-notes"), [skipped, notices], () => [
      notes(
        `${count(skipped.length, "file")} left out`,
        skipped.map(({ file, cause }) => `\`${file}\` is left out, as it ${cause}`),
      ),
      notes(count(notices.length, "note"), notices.map(this.reword)),
    ]);
  }

  showTasks() {
    this.findings = findingsOf(this.tasks.of("vet", this.subject));
    showModels(this);
    this.offerFilters();
    this.choose();
  }

  /**
   * What a picture can be filtered by.
   * @param {Picture} picture
   */
  kindsOf({ file, bucket, warnings, repeats, caption }) {
    const kinds = [bucket.join("×")];
    if (warnings.length > 0) kinds.push("With warnings");
    if (this.findings.has(file)) kinds.push("With findings");
    if (warnings.some((warning) => warning.startsWith("Cut "))) kinds.push("Caption is cut");
    if (!caption) kinds.push("No caption of its own");
    if (repeats === 0) kinds.push("Held out");
    return kinds;
  }

  offerFilters() {
    /** @type {Map<string, number>} */
    const kinds = new Map();
    for (const kind of this.pictures.flatMap((picture) => this.kindsOf(picture)))
      kinds.set(kind, (kinds.get(kind) ?? 0) + 1);
    const buckets = [...kinds].filter(([kind]) => kind.includes("×")).sort(([, a], [, b]) => b - a);
    const others = [...kinds].filter(([kind]) => !kind.includes("×")).sort(([a], [b]) => b.localeCompare(a));
    const wanted = this.filter.value;
    if (wanted && !kinds.has(wanted) && !this.isStale) others.push([wanted, 0]);
    render(this.filter, [others, buckets], () => [
      h("option", { value: "" }, "All pictures"),
      ...[...others, ...buckets].map(([kind, all]) =>
        h("option", { value: kind, selected: kind === wanted }, `${kind} (${number(all)})`),
      ),
    ]);
  }

  chooseAfresh() {
    Object.assign(this, { chosen: new Set(), page: 0 });
    this.choose();
  }

  /** One that was chosen stays so, as an edited caption must not make its picture vanish from under the cursor. */
  choose() {
    const kind = this.filter.value;
    const text = this.search.value.trim().toLowerCase();
    const matches = (/** @type {Picture} */ picture) =>
      (!kind || this.kindsOf(picture).includes(kind)) &&
      (!text || `${picture.file}\n${picture.caption}`.toLowerCase().includes(text));
    const chosen = this.pictures.filter((picture) => this.chosen.has(picture.path) || matches(picture));
    this.chosen = new Set(chosen.map(({ path }) => path));
    this.page = Math.min(this.page, Math.max(0, Math.ceil(chosen.length / PAGE) - 1));
    this.turn(0);
    showLeftOut(this.leftOut, text, this.load);
  }

  /** @param {number} by */
  turn(by) {
    const pages = Math.max(1, Math.ceil(this.chosen.size / PAGE));
    this.page = (this.page + by + pages) % pages;
    const first = this.page * PAGE;
    const wanted = this.pictures.filter(({ path }) => this.chosen.has(path)).slice(first, first + PAGE);
    const known = this.tiles;
    this.tiles = new Map();
    for (const picture of wanted) {
      const tile = known.get(picture.path) ?? new Tile(picture, this);
      tile.show(picture, this.findings.get(picture.file) ?? []);
      this.tiles.set(picture.path, tile);
    }
    place(
      part("tiles"),
      [...this.tiles.values()].map((tile) => tile.element),
    );
    const range = `${number(first + 1)}–${number(first + wanted.length)} of ${number(this.chosen.size)}`;
    say(part("page-range"), wanted.length > 0 ? range : "None match");
    part("page-back").hidden = part("page-on").hidden = pages === 1;
    showStrayDrafts((path) => this.tiles.has(path), this.load);
  }

  showDrafts() {
    for (const tile of this.tiles.values()) tile.showDraft();
    showStrayDrafts((path) => this.tiles.has(path), this.load);
  }
}

/**
 * Gives `list` these children, and leaves those that it has where they are, as one may be typed in.
 * The keyboard's place passes from a tile that goes to its neighbour.
 * @param {Element} list
 * @param {Element[]} wanted
 */
function place(list, wanted) {
  const gone = [...list.children].filter((child) => !wanted.includes(child));
  const left = gone.find((child) => child.contains(document.activeElement));
  const heir = [left?.nextElementSibling, left?.previousElementSibling].find(
    (tile) => tile && wanted.includes(tile),
  );
  for (const child of gone) child.remove();
  wanted.forEach(
    (child, index) =>
      void (list.children[index] === child || list.insertBefore(child, list.children[index] ?? null)),
  );
  heir?.querySelector("button")?.focus({ preventScroll: true });
}
