// Several runs side by side: their curves, their pictures, and the settings in which they differ.

/** @import { Column, Filled, Form, Run, Setup } from "../types.js" */
import { get, poll } from "../api.js";
import { labelled } from "../dialog.js";
import { h, mount, part, render, say } from "../dom.js";
import { layOut } from "../form/layout.js";
import { offerPictures } from "../viewer.js";
import { lastPart, stepName } from "../words.js";
import { chart } from "./chart.js";
import { download } from "./downloads.js";
import { promptRow, sampleOf, scores } from "./grid.js";
import { allRuns, refreshRuns } from "./list.js";

/** As many as there are colours. */
const MAX_RUNS = 6;

/**
 * @param {string[]} given The ids of the runs. With none, it takes the two latest.
 * @param {Setup} setup
 * @param {AbortSignal} signal Fires when another view takes over.
 */
export async function showComparison(given, setup, signal) {
  await refreshRuns();
  if (signal.aborted) return;
  document.title = "Compare runs · lorakiln";
  mount("compare-view");
  let ids = (
    given.length > 0
      ? given
      : allRuns()
          .slice(0, 2)
          .map(({ id }) => id)
  ).slice(0, MAX_RUNS);
  /** The step that the user has chosen of each run. @type {Map<string, number>} */
  const steps = new Map();
  /** By a run's config. @type {Map<string, Form>} */
  const forms = new Map();

  /** @param {Run} run */
  const formOf = async ({ id, config }) => {
    /** @type {Filled | null} */
    const filled = forms.has(`${config}`) ? null : await get(`runs/${id}/form`).catch(() => null);
    if (filled) forms.set(`${config}`, filled.form);
    return forms.get(`${config}`) ?? {};
  };
  const refresh = poll(async () => {
    /** @type {Run[]} */
    const runs = (await Promise.all(ids.map((id) => get(`runs/${id}`).catch(() => [])))).flat();
    const settings = await Promise.all(runs.map(formOf));
    if (signal.aborted) return;
    offerRuns(ids, (chosen) => {
      ids = chosen;
      history.replaceState(null, "", `#compare/${ids.join(",")}`);
      refresh();
    });
    part("comparison").hidden = runs.length === 0;
    render(
      part("loss"),
      runs.map(({ id, step, steps, held_out }) => [id, step, steps, held_out]),
      () => chart(runs),
    );
    showPictures(runs, steps, refresh);
    render(part("differences"), [ids, settings], () => differences(runs, settings, setup));
  }, signal);
}

/**
 * @param {string[]} ids
 * @param {(ids: string[]) => void} onChosen
 */
function offerRuns(ids, onChosen) {
  const list = part("compare-runs");
  const runs = allRuns().map(({ id, name, folder }) => ({ id, label: `${name}, in ${lastPart(folder)}` }));
  const ticked = () =>
    [...list.querySelectorAll("input")].filter(({ checked }) => checked).map(({ value }) => value);
  render(list, runs, () =>
    runs.map(({ id, label }) => {
      const box = h("input", { type: "checkbox", value: id, "data-key": id, checked: ids.includes(id) });
      box.addEventListener("change", () => onChosen(ticked()));
      return labelled(label, box);
    }),
  );
  const isFull = ticked().length >= MAX_RUNS;
  for (const box of list.querySelectorAll("input")) box.disabled = isFull && !box.checked;
  say(part("compare-limit"), isFull ? `At most ${MAX_RUNS} runs can be compared at once.` : "");
}

/**
 * A row for each prompt of any of the runs, and a column for each run at one of its steps.
 * @param {Run[]} runs
 * @param {Map<string, number>} steps
 * @param {() => unknown} refresh
 */
function showPictures(runs, steps, refresh) {
  const shown = runs.map(({ id, columns, recommended }) => {
    const wanted = steps.get(id) ?? recommended?.step;
    return (
      columns.find(({ step }) => step === wanted) ??
      columns.findLast(({ samples }) => samples.some(Boolean)) ??
      columns.at(-1)
    );
  });
  /** @type {(run: Run, column: Column | undefined, place: number) => HTMLElement} */
  const head = (run, column, place) => {
    const options = run.columns.map(({ step }) => {
      const advice = step === run.recommended?.step ? ", recommended" : "";
      return h("option", { value: step, selected: step === column?.step }, stepName(run, step) + advice);
    });
    const select = h("select", { "aria-label": `Step of ${run.name}`, "data-key": run.id }, ...options);
    select.addEventListener("change", () => steps.set(run.id, Number(select.value)) && refresh());
    const name = h("div", { class: `key run-${place}` }, h("a", { href: `#run/${run.id}` }, run.name));
    return h(
      "th",
      { scope: "col" },
      name,
      ...(column ? [select, ...scores(column), download(run, column, {})] : []),
    );
  };

  render(
    part("grid"),
    [shown, runs.map(({ identity, prompts, columns }) => [identity, prompts, columns.length])],
    () => {
      const prompts = [...new Set(runs.flatMap((run) => run.prompts))];
      const pictures = prompts.map((prompt, row) =>
        runs.map((run, place) => {
          const picture = sampleOf(run, shown[place], run.prompts.indexOf(prompt));
          return (
            picture && {
              ...picture,
              key: `${row} ${run.id}`,
              title: `${run.name}, ${picture.title.toLowerCase()}`,
            }
          );
        }),
      );
      offerPictures("grid", pictures);
      const rows = pictures.map((ofPrompt, row) => {
        const why = (/** @type {Run} */ run) =>
          run.prompts.includes(prompts[row])
            ? "It was not drawn at this step."
            : "This run has no such prompt.";
        return promptRow(prompts[row], ofPrompt, runs.map(why));
      });
      const heads = runs.map((run, place) => head(run, shown[place], place));
      return [h("thead", {}, h("tr", {}, h("td"), ...heads)), h("tbody", {}, ...rows)];
    },
  );
}

/**
 * @param {Run[]} runs
 * @param {Form[]} forms
 * @param {Setup} setup
 */
function differences(runs, forms, setup) {
  const { fields, label } = layOut(setup.fields);
  const texts = (/** @type {string} */ name) => {
    const { kind, default: usual } = fields.get(name) ?? {};
    if (kind === "switch") return forms.map((form) => (form[name] ? "Yes" : "No"));
    return forms.map((form) => [form[name] ?? (usual?.split(";")[0] || "Not set")].flat().join("\n"));
  };
  const names = [...new Set(forms.flatMap(Object.keys))].filter(
    (name) => name !== "out" && new Set(texts(name)).size > 1,
  );
  if (names.length === 0) return [h("p", { class: "hint" }, "They have the same settings.")];
  const rows = names
    .sort()
    .map((name) =>
      h("tr", {}, h("th", { scope: "row" }, label(name)), ...texts(name).map((text) => h("td", {}, text))),
    );
  return [
    h(
      "table",
      { class: "stages" },
      h("tr", {}, h("td"), ...runs.map(({ name }) => h("th", { scope: "col" }, name))),
      ...rows,
    ),
  ];
}
