// A plan's memory against its budgets, and where each stage's weights live.

/** @import { Forecast, Replica, Run, Stage } from "./types.js" */
import { h } from "./dom.js";
import { bytes, count } from "./words.js";

const ACTIVATIONS = { keep: "Kept", recompute: "Recomputed", offload: "Recomputed, inputs on the host" };

/**
 * @param {Forecast} plan
 * @param {Run} [run] For what has been measured.
 */
export function meters(plan, run) {
  const replicas = plan.replicas ?? [];
  return [
    ...(replicas.length > 1 ? team(plan, replicas) : alone(plan, run)),
    meter("Host, planned peak", plan.ram_bytes, plan.ram_budget_bytes),
    run?.ram_bytes ? meter("Host, in use now", run.ram_bytes, plan.ram_budget_bytes) : null,
  ];
}

/**
 * @param {Forecast} plan
 * @param {Run} [run]
 */
function alone(plan, run) {
  const engine = plan.engine === "burn" ? " through Burn" : "";
  return [
    h(
      "p",
      {},
      `${count(plan.steps, "step")} on `,
      h("b", {}, plan.device),
      `${engine}, in ${plan.precision}.`,
    ),
    plan.device !== "cpu" && meter("GPU, planned peak", plan.vram_bytes, plan.vram_budget_bytes),
    run?.peak_vram_bytes ? meter("GPU, measured peak", run.peak_vram_bytes, plan.vram_budget_bytes) : null,
  ];
}

/**
 * Each device's share of a batch, its speed and its memory.
 * @param {Forecast} plan
 * @param {Replica[]} replicas
 */
function team(plan, replicas) {
  const head = ["Device", "Share", "A picture", "Memory"].map((title) => h("th", { scope: "col" }, title));
  const rows = replicas.map((replica) => {
    const {
      device,
      name,
      rank,
      host,
      share,
      seconds_per_picture: seconds,
      vram_bytes,
      vram_budget_bytes,
    } = replica;
    const allowed = vram_budget_bytes === null ? "" : ` of ${bytes(vram_budget_bytes)}`;
    const cells = [
      share === 0 ? `None${replica.problem ? `, as ${replica.problem}` : ""}` : `${share} of ${plan.batch}`,
      seconds === null ? "Not measured" : `${Number(seconds.toPrecision(2))} s`,
      device === "cpu" ? bytes(replica.ram_bytes) : `${bytes(vram_bytes)}${allowed}`,
    ];
    const label = `${device}${name && ` (${name})`}${host === null ? "" : `, rank ${rank} on ${host}`}`;
    return h("tr", {}, h("th", { scope: "row" }, label), ...cells.map((cell) => h("td", {}, cell)));
  });
  const table = h("table", { class: "stages" }, h("tr", {}, ...head), ...rows);
  return [
    h("p", {}, `${count(plan.steps, "step")} on `, h("b", {}, count(replicas.length, "device")), "."),
    h("div", { class: "scrolls", tabindex: 0 }, table),
  ];
}

/** @param {Forecast} plan */
export function placement(plan) {
  const whose = (plan.replicas ?? []).length > 1 ? ` for ${plan.device}` : "";
  return [
    ...stages(plan.stages ?? [], plan.device === "cpu", whose),
    folded("The plan in full", h("ul", {}, ...plan.description.map((line) => h("li", {}, line)))),
  ];
}

/**
 * @param {string} name
 * @param {number} peak
 * @param {number | null} budget
 */
function meter(name, peak, budget) {
  const amount = budget === null ? bytes(peak) : `${bytes(peak)} of ${bytes(budget)}`;
  return h(
    "div",
    { class: "meter" },
    h("span", {}, name),
    h("b", {}, amount),
    budget !== null && h("progress", { value: peak, max: budget, "aria-label": name }),
  );
}

/**
 * @param {Stage[]} all
 * @param {boolean} isCpu
 * @param {string} whose Words that name the device, if the run has several.
 */
function stages(all, isCpu, whose) {
  if (all.length === 0) return [];
  const homes = {
    device: isCpu ? "In memory" : "On the GPU",
    host: "Streamed from the host",
    file: "Streamed from the disk",
  };
  const strip = all.map(({ name, weights, weight_bytes }) => {
    const block = h("span", { class: weights, title: `${name}: ${homes[weights]}` });
    block.style.flexGrow = String(weight_bytes);
    return block;
  });
  const keys = Object.entries(homes).map(([home, words]) => {
    const there = all.filter(({ weights }) => weights === home);
    const size = bytes(there.reduce((sum, stage) => sum + stage.weight_bytes, 0));
    return (
      there.length > 0 &&
      h("span", { class: `key ${home}` }, `${words}: ${count(there.length, "stage")}, ${size}`)
    );
  });
  const head = ["Stage", "Size", "Weights", "Activations"].map((title) => h("th", { scope: "col" }, title));
  const rows = all.map((stage) => {
    const cells = [
      stage.name,
      bytes(stage.weight_bytes),
      homes[stage.weights],
      ACTIVATIONS[stage.activations],
    ];
    return h("tr", {}, ...cells.map((cell) => h("td", {}, cell)));
  });
  const table = h("table", { class: "stages" }, h("tr", {}, ...head), ...rows);
  return [
    h("h3", {}, `Where the weights live${whose}`),
    h("div", { class: "strip", "aria-hidden": "true" }, ...strip),
    h("p", { class: "keys" }, ...keys),
    folded("Each stage", h("div", { class: "scrolls", tabindex: 0 }, table)),
  ];
}

/** The titles of the parts that are open, which stay so when the plan changes. */
const opened = new Set();

/**
 * @param {string} title
 * @param {Node} content
 */
function folded(title, content) {
  const details = h(
    "details",
    { open: opened.has(title) },
    h("summary", { "data-key": title }, title),
    content,
  );
  details.addEventListener("toggle", () => (details.open ? opened.add(title) : opened.delete(title)));
  return details;
}
