// Changes to all captions at once: find and replace, and a tag added or removed. Each can be undone.

/** @import { Edit, Form, Picture, Written } from "../types.js" */
/** @import { Gallery } from "./gallery.js" */
import { problemOf, send } from "../api.js";
import { action, button, find, h, notes, onSubmit, part, render, say } from "../dom.js";
import { showProgress } from "../tasks.js";
import { count, naturally, number } from "../words.js";
import { saveDrafts } from "./drafts.js";

/** What takes a change back. @typedef {{ name: string, form: Form, edits: Edit[] }} Undo */

const UNDO = "lorakiln-undo-1";
const MAX_TAGS = 100;
/** A request holds at most so many edits, and stays well within the server's limit on bytes. */
const MAX_EDITS = 200;
const MAX_LETTERS = 50_000;
/** The latest is last. @type {Undo[]} */
const undos = JSON.parse(sessionStorage.getItem(UNDO) ?? "[]");

/**
 * A line's tags with the space around them. A comma between thousands parts none.
 * @param {string} line
 * @param {string} separator
 */
function split(line, separator) {
  return line.split(separator === "," ? /(?<!\d),|,(?!\d{3}(?![\da-z]))/i : separator);
}

export class Bulk {
  /** @param {Gallery} gallery */
  constructor(gallery) {
    this.gallery = gallery;
    const [text, replacement, tag] = ["find", "replacement", "tag"].map((id) => find(id, HTMLInputElement));
    this.text = text;
    this.tag = tag;
    const problems = part("bulk-problem");
    const change = action(problems, this.change.bind(this));
    onSubmit("replacing", () => {
      const [from, to] = [text.value, replacement.value];
      change(`replacing “${from}”`, ({ caption }) => caption.replaceAll(from, () => to));
    });
    onSubmit("tagging", () => change(`adding “${tag.value.trim()}”`, (picture) => this.withTag(picture)));
    part("tag-remove").addEventListener("click", () => {
      if (tag.reportValidity())
        change(`removing “${tag.value.trim()}”`, (picture) => this.withoutTag(picture));
    });
    part("undo").addEventListener(
      "click",
      action(problems, () => this.undo()),
    );
    text.addEventListener("input", () => this.show());
    part("bulk").addEventListener("toggle", () => this.show());
  }

  /** @param {string} caption */
  tagsOf(caption) {
    const tags = caption.split("\n").flatMap((line) => split(line, this.gallery.separator));
    return new Set(tags.map((tag) => tag.trim()).filter(Boolean));
  }

  /** @param {Picture} picture */
  withTag({ caption, draws_lines }) {
    const tag = this.tag.value.trim();
    const separator = this.gallery.separator.trimEnd();
    const add = (/** @type {string} */ text) => {
      if (this.tagsOf(text).has(tag) || !tag) return text;
      return text ? `${text}${text.endsWith(separator) ? "" : separator} ${tag}` : tag;
    };
    return (draws_lines ? caption.split("\n") : [caption]).map(add).join("\n");
  }

  /** @param {Picture} picture */
  withoutTag({ caption }) {
    const { separator } = this.gallery;
    const isKept = (/** @type {string} */ tag) => tag.trim() !== this.tag.value.trim();
    return caption
      .split("\n")
      .map((line) => split(line, separator).filter(isKept).join(separator).trim())
      .join("\n");
  }

  show() {
    if (!find("bulk", HTMLDetailsElement).open) return;
    const { pictures } = this.gallery;
    const wanted = this.text.value;
    say(
      part("found"),
      wanted &&
        `It is in ${count(pictures.filter(({ caption }) => caption.includes(wanted)).length, "caption")}.`,
    );
    part("undo").hidden = undos.length === 0;
    say(part("undo"), `Undo ${undos.at(-1)?.name ?? ""}`);

    /** @type {Map<string, number>} */
    const counts = new Map();
    for (const { caption } of pictures)
      for (const tag of this.tagsOf(caption)) counts.set(tag, (counts.get(tag) ?? 0) + 1);
    const common = [...counts].sort(([a, ofA], [b, ofB]) => ofB - ofA || naturally(a, b)).slice(0, MAX_TAGS);
    render(part("tags"), [common, counts.size], () => [
      ...common.map(([tag, all]) => {
        const choose = () => Object.assign(this.tag, { value: tag }).focus();
        return h(
          "li",
          {},
          button(
            { "data-key": tag, title: tag },
            choose,
            h("span", { dir: "auto" }, tag),
            " ",
            h("small", {}, number(all)),
          ),
        );
      }),
      counts.size > MAX_TAGS &&
        h("li", { class: "hint" }, `And ${count(counts.size - MAX_TAGS, "rarer tag")}`),
    ]);
  }

  /**
   * @param {string} name
   * @param {(picture: Picture) => string} rewrite
   */
  async change(name, rewrite) {
    await saveDrafts();
    await this.gallery.load();
    const { pictures, form } = this.gallery;
    const rewritten = pictures.map((picture) => ({ picture, caption: rewrite(picture).trim() }));
    const changed = rewritten.filter(({ picture, caption }) => caption !== picture.caption);
    const locked = changed.flatMap(({ picture: { file, locked } }) =>
      locked ? [`\`${file}\` stays as it is. ${locked}`] : [],
    );
    const edits = changed
      .filter(({ picture }) => !picture.locked)
      .map(({ picture: { path, is_whole, caption: was }, caption }) => ({
        picture: path,
        caption,
        is_whole,
        was,
      }));
    const { written } = await this.write(edits, form, locked);
    const back = written.map((edit) => ({
      ...edit,
      caption: edit.was ?? "",
      was: edit.caption,
      was_own: true,
    }));
    if (back.length > 0) undos.push({ name, form, edits: back });
    await this.finish();
  }

  async undo() {
    const last = undos.pop();
    if (!last) return;
    const { unsent } = await this.write(last.edits, last.form, []);
    if (unsent.length > 0) undos.push({ ...last, edits: unsent });
    await this.finish();
  }

  async finish() {
    try {
      sessionStorage.setItem(UNDO, JSON.stringify(undos));
    } catch {
      // They are too many for the browser's store, and last until a reload.
      sessionStorage.removeItem(UNDO);
    }
    await this.gallery.load();
  }

  /**
   * Shows its progress, and then what has been changed.
   * @param {Edit[]} edits
   * @param {Form} form
   * @param {string[]} remarks
   */
  async write(edits, form, remarks) {
    const status = part("bulk-status");
    const job = Date.now();
    /** @type {Edit[]} */
    const written = [];
    let isCancelled = false;
    let done = 0;
    while (done < edits.length && !isCancelled) {
      showProgress(
        status,
        job,
        `Writing captions: ${number(done)} of ${number(edits.length)}`,
        { done, total: edits.length },
        () => {
          isCancelled = true;
        },
      );
      let letters = 0;
      const fits = (/** @type {Edit} */ edit, /** @type {number} */ place) => {
        letters += JSON.stringify(edit).length;
        return place === 0 || letters <= MAX_LETTERS;
      };
      const some = edits.slice(done, done + MAX_EDITS).filter(fits);
      try {
        /** @type {Written[]} */
        const results = await send("captions", { form, edits: some }, "PUT");
        written.push(...some.filter((_, place) => !results[place].error));
        remarks.push(
          ...results.flatMap(({ error }) => (error ? [`${error.message}, so it stays as it is`] : [])),
        );
        done += some.length;
      } catch (error) {
        remarks.push(problemOf(error).message);
        break;
      }
    }
    const rest = done < edits.length ? ` ${number(edits.length - done)} more were not reached.` : "";
    render(status, [job], () => [
      h("p", {}, `${count(written.length, "caption")} changed.${rest}`),
      notes(`${count(remarks.length, "caption")} not changed`, remarks),
    ]);
    return { written, unsent: edits.slice(done) };
  }
}
