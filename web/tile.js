// One picture of the gallery, with its references and its caption to edit.

/** @import { Crop, Picture } from "./types.js" */
import { problemOf, send } from "./api.js";
import { h, render, say, showProblem } from "./dom.js";
import { Thumbnail } from "./thumbnail.js";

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
    this.editor = h("textarea", { rows: 3, dir: "auto", "aria-label": `Caption of ${picture.file}` });
    this.editor.value = picture.caption;
    this.facts = h("div", { class: "facts" });
    this.status = h("small", { class: "saved", role: "status" });
    this.problem = h("div", { role: "alert" });
    this.thumbnail = new Thumbnail(picture, this.problem);
    this.references = h("ul", { class: "references", "aria-label": `References of ${picture.file}` });
    const name = h(
      "div",
      { class: "file" },
      h("span", { class: "name", title: picture.file }, picture.file),
      this.status,
    );
    const parts = [this.thumbnail.image, name, this.references, this.editor, this.facts, this.problem];
    this.element = h("li", { class: "tile" }, ...parts);
    this.thumbnail.loadNear(this.element);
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
  }

  /** @param {Picture} picture */
  show(picture) {
    const { caption, trained_caption, size, bucket, repeats, warnings, references } = picture;
    this.picture = picture;
    this.thumbnail.show(picture);
    render(this.references, references, () => references.map((crop) => this.reference(crop)));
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

  /** @param {Crop} crop */
  reference(crop) {
    const thumbnail = new Thumbnail(crop, this.problem);
    const label = h("small", { title: crop.file }, `From ${crop.file} at ${crop.bucket.join("×")}`);
    const row = h("li", {}, thumbnail.image, label);
    thumbnail.loadNear(row);
    return row;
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
