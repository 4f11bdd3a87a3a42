// What models do for the pictures: writing their captions, and finding those that would harm a run.

/** @import { Finding, Task } from "../types.js" */
/** @import { Gallery } from "./gallery.js" */
import { ask, labelled } from "../dialog.js";
import { action, h, part } from "../dom.js";
import { count, number } from "../words.js";
import { saveDrafts } from "./drafts.js";

/** The values are what `caption --prompt` takes. */
const KINDS = {
  "": "Sentences about all of the picture",
  person: "Sentences about all but the person",
  style: "Sentences about all but the style",
  object: "Sentences about all but the object",
  tags: "Danbooru’s tags, as anime models want",
};

/** @param {Gallery} gallery */
export function listenForModels(gallery) {
  const vet = () => gallery.tasks.start("tasks", { kind: "vet", form: gallery.form });
  part("vet").addEventListener("click", action(part("task-problem"), vet));
  part("write-captions").addEventListener("click", () => askForCaptions(gallery));
}

/** @param {Gallery} gallery */
function askForCaptions(gallery) {
  const kind = h(
    "select",
    {},
    ...Object.entries(KINDS).map(([value, words]) => h("option", { value }, words)),
  );
  const question = h("input", { placeholder: "None" });
  const model = h("input", { spellcheck: "false", placeholder: "The usual one, fetched once" });
  const overwrite = h("input", { type: "checkbox" });
  const write = async () => {
    const tags = kind.value === "tags";
    const prompt = question.value.trim() || (tags ? "" : kind.value);
    const captions = {
      tags,
      prompt: prompt || null,
      model: model.value.trim() || null,
      overwrite: overwrite.checked,
    };
    await saveDrafts();
    await gallery.tasks.start("tasks", { kind: "caption", form: gallery.form, captions });
  };
  const content = [
    h(
      "p",
      { class: "hint" },
      "Describe all but what the LoRA is to learn. The run adds the trigger word itself.",
    ),
    labelled("What to write", kind),
    labelled("Or a question of your own", question),
    labelled("Captioning model", model),
    labelled("Replace the captions that are there, and keep the old ones in .old-captions", overwrite),
  ];
  ask("Write captions", content, [{ label: "Write them", isPrimary: true, work: write }]);
}

/** @param {Finding} finding */
function describe(finding) {
  if (finding.kind === "near_duplicate") return `Near-duplicate of ${finding.of}`;
  return finding.kind === "blurred" ? `Blurred by about ${finding.width.toFixed(1)} px` : "Unlike the rest";
}

/**
 * By the names of the pictures.
 * @param {Task | undefined} vetting
 */
export function findingsOf(vetting) {
  return new Map(vetting?.rows.map(({ file, findings = [] }) => [file, findings.map(describe)]));
}

/** @param {Gallery} gallery */
export function showModels({ tasks, subject }) {
  tasks.show(part("caption-task"), tasks.of("caption", subject), ({ rows }) => {
    const sum = (/** @type {"written" | "kept"} */ key) =>
      rows.reduce((all, row) => all + (row[key] ?? 0), 0);
    const kept = sum("kept") > 0 ? ` ${count(sum("kept"), "picture")} had one already.` : "";
    return [
      h(
        "p",
        {},
        `${count(sum("written"), "caption")} written.${kept} Read them through, as a model can be wrong.`,
      ),
    ];
  });
  const vetting = tasks.of("vet", subject);
  // Its notes on the folder are the gallery's own.
  tasks.show(part("vet-task"), vetting && { ...vetting, notices: [] }, (task) => {
    const { size } = findingsOf(task);
    const found = `The check has a finding for ${number(size)} of the pictures. Each is marked on its tile.`;
    return [h("p", {}, size > 0 ? found : "No picture is a near-duplicate, unlike the rest or blurred.")];
  });
}
