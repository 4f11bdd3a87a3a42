// A dialog that moves a picture's crop, by dragging it or with a slider.

/** @import { Picture } from "../types.js" */
import { send } from "../api.js";
import { ask, labelled } from "../dialog.js";
import { h } from "../dom.js";
import { sourceOf } from "./thumbnail.js";

const SLIDERS = ["From left to right", "From top to bottom"];
const AXES = [0, 1];

/** @param {Picture} picture */
function movableAxes({ scaled, bucket }) {
  return AXES.filter((axis) => scaled[axis] - bucket[axis] > 1);
}

/** @param {Picture} picture */
export function canMove(picture) {
  return !picture.is_random && movableAxes(picture).length > 0;
}

/**
 * @param {Picture} picture
 * @param {() => Promise<void>} onMoved
 */
export function moveCrop(picture, onMoved) {
  const { scaled, bucket, path, file } = picture;
  /** The share of each side that is cut away. */
  const slack = AXES.map((axis) => 1 - bucket[axis] / scaled[axis]);
  const sliders = AXES.map((axis) =>
    h("input", { type: "range", min: 0, max: 100, value: Math.round(100 * (picture.crop?.[axis] ?? 0.5)) }),
  );
  const shares = () => sliders.map((slider) => slider.valueAsNumber / 100);
  const kept = h("div");
  const image = h("img", {
    alt: "",
    draggable: "false",
    src: sourceOf({ ...picture, bucket: scaled, crop: null }),
  });
  const frame = h("div", { class: "cropper" }, image, kept);
  frame.style.setProperty("--shape", String(scaled[0] / scaled[1]));

  const show = () => {
    const [left, top] = shares().map((share, axis) => `${100 * share * slack[axis]}%`);
    const [width, height] = slack.map((cut) => `${100 * (1 - cut)}%`);
    Object.assign(kept.style, { left, top, width, height });
  };
  let grip = { at: [0, 0], shares: shares() };
  frame.addEventListener("pointerdown", ({ pointerId, clientX, clientY }) => {
    frame.setPointerCapture(pointerId);
    grip = { at: [clientX, clientY], shares: shares() };
  });
  frame.addEventListener("pointermove", ({ pointerId, clientX, clientY }) => {
    if (!frame.hasPointerCapture(pointerId)) return;
    const moved = [(clientX - grip.at[0]) / frame.clientWidth, (clientY - grip.at[1]) / frame.clientHeight];
    for (const axis of AXES.filter((axis) => slack[axis] > 0)) {
      sliders[axis].valueAsNumber = 100 * (grip.shares[axis] + moved[axis] / slack[axis]);
    }
    show();
  });
  for (const slider of sliders) slider.addEventListener("input", show);
  show();

  const save = (/** @type {number[]} */ crop) =>
    send("picture", { picture: path, crop }, "PUT").then(onMoved);
  ask(
    `The crop of ${file}`,
    [frame, ...movableAxes(picture).map((axis) => labelled(SLIDERS[axis], sliders[axis]))],
    [
      { label: "Use this crop", isPrimary: true, work: () => save(shares()) },
      { label: "Centre it", work: () => save([0.5, 0.5]) },
    ],
  );
}
