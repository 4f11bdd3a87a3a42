// Links to a run's saves, and a dialog that makes a smaller or a bare copy of one.

/** @import { Run } from "../types.js" */
/** @import { Tasks } from "../tasks.js" */
import { address } from "../api.js";
import { ask, labelled } from "../dialog.js";
import { h, part } from "../dom.js";
import { number } from "../words.js";

/**
 * A link to a save, which names its step. The server refuses it if the file is another step's by then.
 * @param {Run} run
 * @param {{ save: string | null, step: number }} column
 * @param {Record<string, string>} attributes
 */
export function download(run, { save, step }, attributes, label = `Download step ${number(step)}`) {
  if (!save) return null;
  const href = address(`runs/${run.id}/save`, { name: save, step: String(step) });
  return h("a", { ...attributes, href, download: "" }, label);
}

/**
 * The run's saves as a select's options, the latest first.
 * @param {Run} run
 * @param {string | undefined} chosen
 */
export function saveOptions({ columns, recommended }, chosen) {
  return columns.toReversed().flatMap(({ save, step }) => {
    const advice = step === recommended?.step ? ", recommended" : "";
    return save
      ? [h("option", { value: save, selected: save === chosen }, `Step ${number(step)}${advice}`)]
      : [];
  });
}

/**
 * @param {Run} run
 * @param {Tasks} tasks
 */
export function askForCopy(run, tasks) {
  const advised = run.columns.find(({ step }) => step === run.recommended?.step)?.save ?? undefined;
  const save = h("select", {}, ...saveOptions(run, advised));
  const rank = h("input", { type: "number", min: 1, max: 1024, placeholder: "As it is" });
  const strip = h("input", { type: "checkbox" });
  const make = async () => {
    const request = { save: save.value, rank: rank.value ? rank.valueAsNumber : null, strip: strip.checked };
    wanted = await tasks.start(`runs/${run.id}/export`, request);
    showCopy(run, tasks);
  };
  const content = [
    h(
      "p",
      { class: "hint" },
      "A lower rank makes a smaller file, and loses a little of what was learned. The run’s own files stay as they are.",
    ),
    h("div", { class: "fields" }, labelled("Save", save), labelled("Lower rank", rank)),
    labelled("Strip the captions, folder names and training settings", strip),
  ];
  ask("Resize or strip", content, [{ label: "Make and download", isPrimary: true, work: make }]);
}

/** The number of the copy that is to be downloaded as soon as it is made. */
let wanted = 0;

/**
 * @param {Run} run
 * @param {Tasks} tasks
 */
export function showCopy({ identity }, tasks) {
  const task = tasks.of("export", identity);
  tasks.show(part("copy-task"), task, ({ number, file, rows }) => {
    const kept = rows.map(
      ({ kept = 1 }) => ` It keeps ${(100 * kept).toFixed(1)}% of what the save changes.`,
    );
    return [
      h("p", {}, h("a", { href: address(`tasks/${number}`), download: "" }, file), " is ready.", ...kept),
    ];
  });
  if (task?.number !== wanted || task.is_running) return;
  wanted = 0;
  if (!task.error) part("copy-task").querySelector("a")?.click();
}
