// One picture of the gallery, with its references, its caption to edit, and what can be done with it.

/** @import { Crop, Form, Picture } from "../types.js" */
/** @import { Draft } from "./drafts.js" */
import { send } from "../api.js";
import { action, button, h, render, say, showProblem } from "../dom.js";
import { canMove, moveCrop } from "./crop.js";
import { discardDraft, draftOf, keepDraft, saveDraft } from "./drafts.js";
import { Thumbnail } from "./thumbnail.js";

/** @typedef {{ form: Form, load: () => Promise<void> }} Owner */

const HELD_OUT =
  "It is not trained on. Its loss shows how well the run does on pictures that it has not seen.";

/**
 * The buttons that settle a caption which could not be saved.
 * @param {Draft} draft
 * @param {(insists: boolean) => unknown} save
 */
export function draftButtons({ edit, isConflict }, save) {
  return [
    button({}, () => save(isConflict), isConflict ? "Keep mine" : "Try again"),
    button({}, () => discardDraft(edit.picture), isConflict ? "Take the file’s" : "Discard"),
  ];
}

export class Tile {
  /**
   * @param {Picture} picture
   * @param {Owner} owner
   */
  constructor(picture, owner) {
    this.picture = picture;
    this.owner = owner;
    /** The caption on disk, and the one that the server last listed. */
    this.written = picture.caption;
    this.listed = picture.caption;
    this.lastSaved = picture.caption;
    this.editor = h("textarea", { rows: 3, dir: "auto", "aria-label": `Caption of ${picture.file}` });
    this.facts = h("div", { class: "facts" });
    this.status = h("small", { class: "saved", role: "status" });
    this.problem = h("div", { role: "alert" });
    this.remark = h("div", { role: "alert" });
    this.thumbnail = new Thumbnail(picture, this.remark);
    this.references = h("ul", { class: "references", "aria-label": `References of ${picture.file}` });
    const name = h(
      "div",
      { class: "file" },
      h("span", { class: "name", title: picture.file }, picture.file),
      this.status,
    );
    const parts = [
      this.thumbnail.image,
      name,
      this.references,
      this.editor,
      this.facts,
      this.problem,
      this.remark,
    ];
    this.element = h("li", { class: "tile" }, ...parts);
    this.thumbnail.loadNear(this.element);
    this.listen();
  }

  listen() {
    this.editor.addEventListener("input", () => {
      const { path, file, is_whole } = this.picture;
      const earlier = draftOf(path);
      const edit = {
        picture: path,
        caption: this.editor.value,
        is_whole,
        was: earlier?.edit.was ?? this.written,
      };
      keepDraft({ problem: null, isConflict: false, ...earlier, file, edit, form: this.owner.form });
      say(this.status, "");
      showProblem(this.remark, null);
    });
    // Pressing a button of a failed caption leaves the field too, and that button decides.
    this.editor.addEventListener("blur", ({ relatedTarget }) => {
      if (!(relatedTarget instanceof Node && this.problem.contains(relatedTarget))) this.save(false);
    });
    this.editor.addEventListener("keydown", (event) => {
      if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
      event.preventDefault();
      if (event.key === "Escape") discardDraft(this.picture.path);
      else this.save(false);
    });
  }

  /**
   * @param {Picture} picture
   * @param {string[]} findings What `--vet` has to say of it.
   */
  show(picture, findings) {
    const { caption, trained_caption, size, bucket, repeats, warnings, references, locked } = picture;
    this.picture = picture;
    this.thumbnail.show(picture);
    render(this.references, references, () => references.map((crop) => this.reference(crop)));
    // A list that was made before the last write must not undo it.
    if (caption !== this.listed && caption !== this.written) say(this.status, "");
    if (caption !== this.listed) this.written = caption;
    this.listed = caption;
    this.editor.readOnly = locked !== null;
    this.showDraft();
    render(this.facts, [picture, findings], () => [
      locked && h("p", {}, locked),
      trained_caption !== caption &&
        h("p", { class: "trained", title: trained_caption }, "Trained as: ", h("q", {}, trained_caption)),
      h("p", {}, `${size.join("×")} → ${bucket.join("×")}`, repeats > 1 && `, ${repeats} times an epoch`),
      repeats === 0 && h("p", { class: "tag", title: HELD_OUT }, "Held out"),
      picture.crop && h("p", { class: "tag" }, "Crop moved"),
      ...[...findings, ...warnings].map((warning) => h("p", { class: "tag warning" }, warning)),
      !picture.is_in_zip && this.buttons(),
    ]);
  }

  showDraft() {
    const draft = draftOf(this.picture.path);
    const text = draft?.edit.caption ?? this.written;
    if (this.editor.value !== text) this.editor.value = text;
    const theirs = { message: "its file has been changed meanwhile", remedy: `it now says “${this.listed}”` };
    const problem = draft?.isConflict ? theirs : (draft?.problem ?? null);
    showProblem(
      this.problem,
      problem,
      ...(draft ? draftButtons(draft, (insists) => this.save(insists)) : []),
    );
  }

  buttons() {
    const { path, file } = this.picture;
    const leaveOut = action(this.remark, async () => {
      await send("picture", { picture: path, left_out: true }, "PUT");
      await this.owner.load();
    });
    const crop = () => moveCrop(this.picture, this.owner.load);
    return h(
      "div",
      { class: "tools" },
      button({ "data-key": "leave", "aria-label": `Leave out ${file}` }, leaveOut, "Leave out"),
      canMove(this.picture) &&
        button({ "data-key": "crop", "aria-label": `Move the crop of ${file}` }, crop, "Crop"),
    );
  }

  /** @param {Crop} crop */
  reference(crop) {
    const thumbnail = new Thumbnail(crop, this.remark);
    const label = h("small", { title: crop.file }, `From ${crop.file} at ${crop.bucket.join("×")}`);
    const row = h("li", {}, thumbnail.image, label);
    thumbnail.loadNear(row);
    return row;
  }

  /**
   * It says "Saved" once the folder, read again as a run would read it, has the caption.
   * @param {boolean} insists
   */
  async save(insists) {
    const { path } = this.picture;
    const caption = await saveDraft(path, insists);
    if (caption !== null) this.written = this.lastSaved = caption;
    this.showDraft();
    if (caption !== null || draftOf(path)?.isConflict) await this.owner.load();
    if (caption !== null && caption === this.lastSaved && !draftOf(path)) this.showOutcome(caption);
  }

  /** @param {string} caption What has been written. */
  showOutcome(caption) {
    const words = (/** @type {string} */ text) =>
      text
        .trim()
        .split(/\s*\n\s*/)
        .join("\n");
    if (words(this.listed) === words(caption)) return say(this.status, "Saved");
    this.written = this.listed;
    this.showDraft();
    const message = caption
      ? "another file’s caption goes before the one that was saved"
      : "with no caption of its own, it takes this one from its folder’s name, table or settings";
    showProblem(this.remark, {
      message,
      remedy: caption ? "see the notes on this folder" : "type another in its place",
    });
  }
}
