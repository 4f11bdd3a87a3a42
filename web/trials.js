// Trying a prompt with any saved step and strength.

/** @import { Run, Trial } from "./types.js" */
import { address, problemOf, send } from "./api.js";
import { button, find, h, lines, part, render, showProblem } from "./dom.js";
import { download } from "./grid.js";
import { listenForBrowsing } from "./picker.js";
import { enlarge } from "./viewer.js";
import { stepName } from "./words.js";

/**
 * @param {string} id
 * @param {() => void} refresh
 */
export function listenForTrials(id, refresh) {
  const save = find("trial-save", HTMLSelectElement);
  const problems = part("trial-problem");
  const references = find("trial-references", HTMLTextAreaElement);
  listenForBrowsing(part("trial"), () => showProblem(problems, null));
  save.addEventListener("change", () => save.setAttribute("data-chosen", save.value));
  part("trial").addEventListener("submit", async (event) => {
    event.preventDefault();
    const [prompt, strength, seed] = ["prompt", "strength", "seed"].map((field) =>
      find(`trial-${field}`, HTMLInputElement),
    );
    const request = {
      prompt: prompt.value || prompt.placeholder,
      save: save.value || null,
      strength: strength.value ? strength.valueAsNumber : null,
      seed: seed.value ? seed.valueAsNumber : null,
      references: lines(references),
    };
    showProblem(problems, await send(`runs/${id}/trials`, request).then(() => null, problemOf));
    refresh();
  });
}

/** @param {Run} run */
export function showTrials(run) {
  const select = find("trial-save", HTMLSelectElement);
  const saves = run.columns.filter(({ save }) => save);
  render(
    select,
    saves.map(({ save }) => save),
    () => [
      // Until one is chosen, it is the latest.
      ...saves
        .toReversed()
        .map(({ save, step }) =>
          h("option", { value: save ?? "", selected: select.dataset.chosen === save }, stepName(run, step)),
        ),
      h("option", { value: "", selected: select.dataset.chosen === "" }, "Base model"),
    ],
  );
  find("trial-prompt", HTMLInputElement).placeholder = run.prompts[0] ?? "";
  find("trial-strength", HTMLInputElement).disabled = run.full || !select.value;
  offerReferences(run);

  render(part("trials"), run.trials, () => {
    const pictures = run.trials.map((trial) => {
      const source = address(`runs/${run.id}/trials/${trial.number}`);
      return trial.drawing || trial.error ? null : { source, title: title(run, trial), prompt: trial.prompt };
    });
    return run.trials.map((trial, place) => {
      const picture = pictures[place];
      const column = saves.find(({ save }) => save === trial.save);
      const image = picture && h("img", { alt: `${picture.title}: ${trial.prompt}`, src: picture.source });
      const problem = h("div");
      showProblem(problem, trial.error);
      return h(
        "li",
        { class: trial.error ? "tile broken" : "tile" },
        image &&
          button({ class: "picture", "data-key": trial.number }, () => enlarge([pictures], 0, place), image),
        trial.drawing && h("div", { class: "blank" }, "Drawing…"),
        h("p", { dir: "auto" }, trial.prompt),
        h("small", {}, title(run, trial)),
        ...trial.references.map((path) => h("small", { title: path }, `From ${path.split(/[\\/]/).at(-1)}`)),
        column && download(run, column, { "data-key": `save ${trial.number}` }, "Download this step"),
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
  field.dataset.offered = "true";
  field.value ||= references.join("\n");
  find("trial-editing", HTMLDetailsElement).open = true;
}

/**
 * @param {Run} run
 * @param {Trial} trial
 */
function title(run, { save, step, strength, seed }) {
  const source = save ? stepName(run, step) : "Base model";
  const scale = save && !run.full ? ` at ${strength ?? 1}` : "";
  return `${source}${scale}${seed === null ? "" : `, seed ${seed}`}`;
}
