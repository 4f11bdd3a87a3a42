// The training and held-out loss by step, of one run or of several. The server has cut each curve to a few hundred points.

/** @import { Run } from "../types.js" */
import { h } from "../dom.js";
import { number } from "../words.js";

const HELD_OUT =
  "Held-out pictures are not trained on. If their loss rises, the run has begun to learn the others by heart.";

/** @param {Run[]} runs With several, each has a colour of its own, and its held-out loss is dashed. */
export function chart(runs) {
  if (runs.every(({ curve }) => curve.length === 0))
    return [h("p", { class: "hint" }, "The loss appears with the first step.")];
  const isAlone = runs.length === 1;
  const last = Math.max(...runs.map(({ step, steps }) => Math.max(steps ?? 0, step)));
  const losses = runs.flatMap(({ curve, held_out }) => [
    ...curve.map(({ smooth }) => smooth),
    ...held_out.map(({ loss }) => loss),
  ]);
  const top = roundUp(Math.max(...losses) * 1.1);
  /** @type {(step: number, loss: number) => string} */
  const at = (step, loss) => `${((100 * step) / last).toFixed(2)},${(100 - (100 * loss) / top).toFixed(2)}`;

  const svg = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" });
  svg.append(shape("path", { class: "rule", d: "M0,0H100M0,50H100" }));
  const keys = runs.map(({ curve, held_out }, place) => {
    const [training, held] = isAlone ? ["training", "held-out"] : [`run-${place}`, `run-${place} dashed`];
    const band = [
      ...curve.map((point) => at(point.step, point.most)),
      ...curve.map((point) => at(point.step, point.least)).reverse(),
    ];
    const measured = held_out.map((point) => at(point.step, point.loss));
    if (isAlone) svg.append(shape("polygon", { class: "range", points: band.join(" ") }));
    svg.append(
      shape("polyline", {
        class: training,
        points: curve.map((point) => at(point.step, point.smooth)).join(" "),
      }),
      shape("polyline", { class: held, points: measured.join(" ") }),
    );
    if (isAlone && measured.length <= 50)
      svg.append(
        shape("path", { class: "held-out dots", d: measured.map((position) => `M${position}h0`).join("") }),
      );
    return [training, held].map((name) => h("span", { class: `key ${name}` }));
  });

  /** @param {number} wanted */
  const readOut = (wanted) => {
    runs.forEach(({ name, curve, held_out }, place) => {
      const point = curve.findLast(({ step }) => step <= wanted) ?? curve[0];
      const measured = held_out.findLast(({ step }) => step <= wanted);
      const [training, held] = keys[place];
      training.textContent = point
        ? `${isAlone ? "Training" : `${name}:`} ${digits(point.smooth)} at step ${number(point.step)}`
        : `${name}: no step yet`;
      held.textContent = measured ? `Held out ${digits(measured.loss)} at step ${number(measured.step)}` : "";
    });
  };
  readOut(last);
  svg.setAttribute("aria-label", `The loss by step. ${keys.map(([key]) => key.textContent).join(". ")}`);
  svg.addEventListener("pointerleave", () => readOut(last));
  svg.addEventListener("pointermove", ({ clientX }) => {
    const { left, width } = svg.getBoundingClientRect();
    readOut((last * (clientX - left)) / width);
  });

  /** @type {(name: string, labels: string[]) => HTMLElement} */
  const axis = (name, labels) => h("div", { class: name }, ...labels.map((label) => h("span", {}, label)));
  const heights = [top, top / 2, 0].map((loss) => String(Number(loss.toPrecision(3))));
  return [
    ...keys.map((both) => h("p", { class: "keys" }, ...both)),
    h("div", { class: "chart" }, axis("losses", heights), svg, axis("steps", ["0", `Step ${number(last)}`])),
    runs.some(({ held_out }) => held_out.length > 0) && h("p", { class: "hint" }, HELD_OUT),
  ];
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
