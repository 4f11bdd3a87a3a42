// The training and held-out loss by step. The server has cut the curve to a few hundred points.

/** @import { Point, Run } from "./types.js" */
import { h } from "./dom.js";
import { number } from "./words.js";

/** The line is a running mean over at least so many steps, and a thirtieth of the run so far. */
const LEAST_SPAN = 10;

/** @param {Run} run */
export function chart({ curve, held_out, steps, step }) {
  if (curve.length === 0) return [h("p", { class: "hint" }, "The loss appears with the first step.")];
  const means = smoothed(curve);
  const last = Math.max(steps ?? 0, step);
  const top = roundUp(Math.max(...means, ...held_out.map(({ loss }) => loss)) * 1.1);
  /** @type {(step: number, loss: number) => string} */
  const at = (step, loss) => `${((100 * step) / last).toFixed(2)},${(100 - (100 * loss) / top).toFixed(2)}`;
  const band = [
    ...curve.map((point) => at(point.step, point.most)),
    ...curve.map((point) => at(point.step, point.least)).reverse(),
  ];
  const held = held_out.map((point) => at(point.step, point.loss));

  const svg = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" });
  svg.setAttribute(
    "aria-label",
    `The training loss goes from ${digits(means[0])} to ${digits(means.at(-1) ?? 0)}`,
  );
  svg.append(
    shape("path", { class: "rule", d: "M0,0H100M0,50H100" }),
    shape("polygon", { class: "range", points: band.join(" ") }),
    shape("polyline", {
      class: "training",
      points: curve.map((point, i) => at(point.step, means[i])).join(" "),
    }),
    shape("polyline", { class: "held-out", points: held.join(" ") }),
    shape("path", {
      class: "held-out dots",
      d: held.length > 50 ? "" : held.map((position) => `M${position}h0`).join(""),
    }),
  );

  const training = h("span", { class: "key training" });
  const heldOut = h("span", { class: "key held-out" });
  /** @param {number} wanted */
  const readOut = (wanted) => {
    const place = Math.max(
      0,
      curve.findLastIndex((point) => point.step <= wanted),
    );
    const measured = held_out.findLast((point) => point.step <= wanted);
    training.textContent = `Training ${digits(means[place])} at step ${number(curve[place].step)}`;
    heldOut.textContent = measured
      ? `Held out ${digits(measured.loss)} at step ${number(measured.step)}`
      : "";
  };
  readOut(last);
  svg.addEventListener("pointerleave", () => readOut(last));
  svg.addEventListener("pointermove", ({ clientX }) => {
    const { left, width } = svg.getBoundingClientRect();
    readOut((last * (clientX - left)) / width);
  });

  /** @type {(name: string, labels: string[]) => HTMLElement} */
  const axis = (name, labels) => h("div", { class: name }, ...labels.map((label) => h("span", {}, label)));
  const losses = axis(
    "losses",
    [top, top / 2, 0].map((loss) => String(Number(loss.toPrecision(3)))),
  );
  return [
    h("p", { class: "keys" }, training, held_out.length > 0 && heldOut),
    h("div", { class: "chart" }, losses, svg, axis("steps", ["0", `Step ${number(last)}`])),
  ];
}

/** @param {Point[]} curve */
function smoothed(curve) {
  const span = Math.ceil(Math.max(LEAST_SPAN / curve[0].step, curve.length / 30));
  return curve.map((_, place) => {
    const near = curve.slice(Math.max(0, place + 1 - span), place + 1);
    return near.reduce((sum, point) => sum + point.mean, 0) / near.length;
  });
}

/**
 * To a number whose half is round too.
 * @param {number} value
 */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return unit * ([1, 1.2, 1.6, 2, 3, 4, 5, 6, 8].find((multiple) => multiple * unit >= value) ?? 10);
}

/** @param {number} loss */
function digits(loss) {
  return loss.toPrecision(3);
}

/**
 * @template {keyof SVGElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string>} attributes
 */
function shape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}
