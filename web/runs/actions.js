// What can be done with a run: stopping, resuming, extending, reusing and removing it.

/** @import { Run } from "../types.js" */
/** @import { Tasks } from "../tasks.js" */
import { address, send } from "../api.js";
import { ask, labelled } from "../dialog.js";
import { button, h, part, render, showProblem } from "../dom.js";
import { count, number } from "../words.js";
import { askForCopy, download } from "./downloads.js";

/**
 * @typedef {object} Owner
 * @property {() => Run} latest
 * @property {(action: string) => unknown} act
 * @property {() => Promise<void>} refresh
 * @property {Tasks} tasks
 */

/** @param {Owner} owner */
export function showActions(owner) {
  const { latest, act, tasks } = owner;
  const run = latest();
  const { id, state, step, result, has_report } = run;
  const hasEnded = ["stopped", "failed", "finished"].includes(state);
  const isBroken = hasEnded && state !== "finished";
  const hasSaves = run.columns.some(({ save }) => save);
  const final = state === "finished" ? result : null;
  // With its result gone, the run offers its last numbered save.
  const offered = final?.is_gone ? run.columns.findLast(({ save }) => save) : final;
  const what = run.full ? "model" : "LoRA";

  render(part("actions"), [state, offered, final, has_report, step > 0], () => [
    state === "running" &&
      step > 0 &&
      button({ "data-key": "save" }, () => act("save"), "Save and sample now"),
    !hasEnded &&
      button(
        { "data-key": "act", "aria-disabled": state === "stopping" && "true" },
        () => state === "stopping" || act("stop"),
        "Stop",
      ),
    isBroken && step > 0 && button({ "data-key": "restart" }, () => act("restart"), "Start afresh"),
    // A caption that was edited meanwhile must not cost the steps so far.
    isBroken &&
      button({ "data-key": "act", class: "primary" }, () => act(step > 0 ? "continue" : "resume"), "Resume"),
    has_report && h("a", { class: "button", href: address(`runs/${id}/report`), target: "_blank" }, "Report"),
    offered &&
      download(
        run,
        offered,
        { class: "button primary", "data-key": "act" },
        final?.is_gone ? undefined : `Download ${what}, step ${number(offered.step)}`,
      ),
  ]);
  const gone = final?.is_gone && {
    message: `the final ${what}, \`${final.save}\`, is gone from its folder`,
    remedy: offered ? "put it back, or download one of the saves that are left" : "put it back",
  };
  showProblem(part("run-problem"), run.error ?? (gone || null));

  render(
    part("more-actions"),
    [hasEnded, state === "queued", step > 0, hasSaves, run.config !== null],
    () => [
      run.config !== null &&
        h("a", { class: "button", href: `#new/${id}`, "data-key": "reuse" }, "New run from these settings"),
      hasEnded && step > 0 && button({ "data-key": "extend" }, () => askForSteps(owner), "More steps"),
      hasSaves &&
        !run.full &&
        button({ "data-key": "copy" }, () => askForCopy(latest(), tasks), "Resize or strip"),
      (hasEnded || state === "queued") &&
        button({ "data-key": "remove" }, () => askToRemove(latest()), "Remove"),
    ],
  );
}

/** @param {Owner} owner */
function askForSteps({ latest, refresh }) {
  const { id, step, steps } = latest();
  const planned = Math.max(step, steps ?? 0);
  const more = h("input", { type: "number", min: 1, required: true, value: Math.ceil(planned / 2) });
  const total = h("p", { class: "hint", role: "status" });
  const show = () => {
    total.textContent = `It goes on from step ${number(step)} to step ${number(planned + (more.valueAsNumber || 0))}, at the learning rates of a run of that length. Its saves so far stay.`;
  };
  more.addEventListener("input", show);
  show();
  const extend = () => send(`runs/${id}/extend`, { steps: planned + more.valueAsNumber }).then(refresh);
  ask(
    "More steps",
    [labelled("Steps to add", more), total],
    [{ label: "Train on", isPrimary: true, work: extend }],
  );
}

/** @param {Run} run */
function askToRemove({ id, name, columns }) {
  const remove = async (/** @type {boolean} */ delete_files) => {
    const { kept } = await send(`runs/${id}`, { delete_files }, "DELETE");
    const words = kept ? ["Its files are in ", h("code", {}, kept), "."] : ["Its files are deleted."];
    const close = button({}, () => part("news").replaceChildren(), "Dismiss");
    part("news").replaceChildren(
      h("p", { class: "banner tools" }, h("span", {}, `${name} is removed. `, ...words), close),
    );
    location.hash = "new";
  };
  const saves = count(columns.filter(({ save }) => save).length, "saved step");
  const content = [
    h(
      "p",
      {},
      `It leaves the list, and its name is free for a new run. Should its files go too? Those are its result, ${saves}, its samples and its state.`,
    ),
    h(
      "p",
      { class: "hint" },
      "Files that are kept move into a folder of their own. Deleting cannot be undone. Your pictures and your model stay either way.",
    ),
  ];
  ask(`Remove ${name}?`, content, [
    { label: "Keep its files", work: () => remove(false) },
    { label: "Delete its files", work: () => remove(true) },
  ]);
}
