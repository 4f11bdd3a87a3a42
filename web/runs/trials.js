// Trying a prompt with any saved step and strength.

/** @import { Run, Setup, Trial } from "../types.js" */
import { address, send } from "../api.js";
import { action, find, h, lines, notes, onSubmit, part, render, showProblem } from "../dom.js";
import { browseButton } from "../picker.js";
import { offerPictures } from "../viewer.js";
import { count, lastPart, stepName } from "../words.js";
import { download, saveOptions } from "./downloads.js";
import { cell } from "./grid.js";

/**
 * @param {string} id
 * @param {Setup} setup
 * @param {() => Promise<void>} refresh
 */
export function listenForTrials(id, setup, refresh) {
  const save = find("trial-save", HTMLSelectElement);
  const references = find("trial-references", HTMLTextAreaElement);
  references.after(browseButton(references, "References", "picture", setup));
  save.addEventListener("change", () => save.setAttribute("data-chosen", save.value));
  const draw = action(part("trial-problem"), async () => {
    const [prompt, strength, seed] = ["prompt", "strength", "seed"].map((field) =>
      find(`trial-${field}`, HTMLInputElement),
    );
    const text = prompt.value.trim() || prompt.placeholder;
    const isRow = [...part("run-prompts").children].some(({ textContent }) => textContent === text);
    const request = {
      prompt: text,
      save: save.value || null,
      strength: strength.value ? strength.valueAsNumber : null,
      seed: seed.value ? seed.valueAsNumber : null,
      // One of the run's prompts has references of its own, unless the user has named others.
      references: isRow && references.value === (references.dataset.offered ?? "") ? null : lines(references),
    };
    await send(`runs/${id}/trials`, request);
    await refresh();
  });
  onSubmit("trial", () => part("trial-draw").ariaDisabled || draw());
}

/** @param {Run} run */
export function showTrials(run) {
  const select = find("trial-save", HTMLSelectElement);
  // Until one is chosen, it is the latest.
  render(select, [run.columns.map(({ save }) => save), run.recommended], () => [
    ...saveOptions(run, select.dataset.chosen),
    h("option", { value: "", selected: select.dataset.chosen === "" }, "Base model"),
  ]);
  render(part("run-prompts"), run.prompts, () =>
    run.prompts.map((prompt) => h("option", { value: prompt }, prompt)),
  );
  find("trial-prompt", HTMLInputElement).placeholder = run.prompts[0] ?? "";
  find("trial-strength", HTMLInputElement).disabled = run.full || !select.value;
  part("trial-draw").ariaDisabled = run.trials.some(({ drawing }) => drawing) ? "true" : null;
  offerReferences(run);

  render(part("trials"), run.trials, () => {
    const pictures = run.trials.map((trial) => {
      const source = address(`runs/${run.id}/trials/${trial.number}`);
      const picture = { key: String(trial.number), source, title: title(run, trial), prompt: trial.prompt };
      return trial.drawing || trial.error ? null : picture;
    });
    offerPictures("trials", [pictures]);
    return run.trials.map((trial, place) => {
      const picture = pictures[place];
      const problem = h("div");
      showProblem(problem, trial.error);
      return h(
        "li",
        { class: trial.error ? "tile broken" : "tile" },
        picture && cell("trials", picture),
        trial.drawing && h("div", { class: "blank" }, "Drawing…"),
        h("p", { dir: "auto" }, trial.prompt),
        h("small", {}, title(run, trial)),
        ...trial.references.map((path) => h("small", { title: path }, `From ${lastPart(path)}`)),
        download(run, { save: trial.download, step: trial.step }, { "data-key": `save ${trial.number}` }),
        trial.save && !trial.download && h("small", {}, "Its save is no longer this run’s."),
        notes(count(trial.notices.length, "note"), trial.notices),
        problem,
      );
    });
  });
}

/**
 * Fills in the references of the run's own samples. That is done once, so that they can be changed or cleared.
 * @param {Run} run
 */
function offerReferences({ references }) {
  const field = find("trial-references", HTMLTextAreaElement);
  if (references.length === 0 || field.dataset.offered) return;
  field.dataset.offered = references.join("\n");
  field.value ||= field.dataset.offered;
  find("trial-editing", HTMLDetailsElement).open = true;
}

/**
 * @param {Run} run
 * @param {Trial} trial
 */
function title(run, { save, step, strength, seed }) {
  const source = save ? stepName(run, step) : "Base model";
  const scale = save && !run.full && strength !== null ? ` at ${strength}` : "";
  return `${source}${scale}${seed === null ? "" : `, seed ${seed}`}`;
}
