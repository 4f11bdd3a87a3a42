// One picture of the gallery, with its caption to edit.

/** @import { Picture } from "./types.js" */
import { address, get, problemOf, send } from "./api.js";
import { h, render, say, showProblem } from "./dom.js";

/** The server finishes a thumbnail that it has begun, so few are asked for at once, and none is dropped. */
const MAX_LOADING = 3;
/** The tiles in or near the window. @type {Set<Tile>} */
const near = new Set();
/** @type {Set<Tile>} */
const loading = new Set();

function loadThumbnails() {
  for (const tile of near) {
    const source = address("thumbnail", tile.query());
    if (loading.size >= MAX_LOADING) return;
    if (loading.has(tile) || tile.image.getAttribute("src") === source) continue;
    loading.add(tile);
    Object.assign(tile.image, { src: source, hidden: false });
  }
}

export class Tile {
  /**
   * @param {Picture} picture
   * @param {Set<Tile>} unsaved It keeps itself in this for as long as it has an edit to write.
   * @param {() => void} onSaved
   */
  constructor(picture, unsaved, onSaved) {
    this.picture = picture;
    this.unsaved = unsaved;
    this.onSaved = onSaved;
    this.writing = Promise.resolve();
    /** The caption on disk, and the one that the server last listed. */
    this.written = picture.caption;
    this.listed = picture.caption;
    this.image = h("img", { alt: "", decoding: "async", fetchpriority: "low" });
    this.editor = h("textarea", { rows: 3, dir: "auto", "aria-label": `Caption of ${picture.file}` });
    this.editor.value = picture.caption;
    this.facts = h("div", { class: "facts" });
    this.status = h("small", { class: "saved", role: "status" });
    this.problem = h("div", { role: "alert" });
    const name = h(
      "div",
      { class: "file" },
      h("span", { class: "name", title: picture.file }, picture.file),
      this.status,
    );
    this.element = h("li", { class: "tile" }, this.image, name, this.editor, this.facts, this.problem);
    this.listen();
  }

  listen() {
    // `save` shows its own failure.
    const save = () => this.save().catch(() => {});
    this.editor.addEventListener("input", () => {
      this.unsaved.add(this);
      say(this.status, "");
    });
    this.editor.addEventListener("blur", save);
    this.editor.addEventListener("keydown", (event) => {
      if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
      event.preventDefault();
      if (event.key === "Escape") this.editor.value = this.written;
      save();
    });
    const loadNext = () => {
      loading.delete(this);
      loadThumbnails();
    };
    const onMoved = (/** @type {IntersectionObserverEntry[]} */ entries) => {
      if (entries.at(-1)?.isIntersecting) near.add(this);
      else near.delete(this);
      // Each tile is told in turn, and those that have just left must not start to load.
      setTimeout(loadThumbnails);
    };
    new IntersectionObserver(onMoved, { rootMargin: "100%" }).observe(this.element);
    this.image.addEventListener("load", loadNext);
    this.image.addEventListener("error", () => {
      loadNext();
      this.image.hidden = true;
      get("thumbnail", this.query()).catch((error) => showProblem(this.problem, problemOf(error)));
    });
  }

  query() {
    const { path, scaled, bucket, stamp } = this.picture;
    return { path, scaled: scaled.join("x"), bucket: bucket.join("x"), stamp };
  }

  /** @param {Picture} picture */
  show(picture) {
    const { caption, trained_caption, size, bucket, repeats, warnings } = picture;
    this.picture = picture;
    if (near.has(this)) setTimeout(loadThumbnails);
    if (caption !== this.listed && !this.unsaved.has(this)) {
      this.written = caption;
      if (this.editor.value !== caption) this.editor.value = caption;
    }
    this.listed = caption;
    render(this.facts, picture, () => [
      trained_caption !== caption &&
        h("p", { class: "trained", title: trained_caption }, "Trained as: ", h("q", {}, trained_caption)),
      h("p", {}, `${size.join("×")} → ${bucket.join("×")}`, repeats > 1 && `, ${repeats} times an epoch`),
      repeats === 0 && h("p", { class: "tag" }, "Held out"),
      ...warnings.map((warning) => h("p", { class: "tag warning" }, warning)),
    ]);
  }

  /** Writes the caption if it has changed, after any write that is under way. */
  save() {
    this.writing = this.writing.catch(() => {}).then(() => this.write());
    return this.writing;
  }

  async write() {
    const typed = this.editor.value;
    const { path, is_whole } = this.picture;
    const caption = (is_whole ? typed : typed.replace(/\s*[\r\n]\s*/g, " ")).trim();
    try {
      if (caption !== this.written) {
        await send("caption", { picture: path, caption, is_whole }, "PUT");
        this.written = caption;
        say(this.status, "Saved");
        this.onSaved();
      }
      if (this.editor.value === typed && this.unsaved.delete(this)) showProblem(this.problem, null);
    } catch (error) {
      showProblem(this.problem, problemOf(error));
      throw error;
    }
  }
}
