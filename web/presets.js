// Starting points for three kinds of LoRA. docs/web.md gives the reasons.

/** @import { Form } from "./types.js" */

/** @type {Record<string, Form>} */
export const PRESETS = {
  person: {
    caption: "a photo of a person",
    rank: "16",
    lr: "0.0002",
    flip: false,
    "caption-dropout": "",
    "sample-prompt": [
      "a portrait photo of [trigger]",
      "[trigger] walking on a beach at sunset",
      "an oil painting of [trigger]",
    ],
  },
  style: {
    caption: "a picture",
    rank: "32",
    lr: "0.0001",
    flip: true,
    "caption-dropout": "0.05",
    "sample-prompt": [
      "[trigger], a lighthouse on a cliff",
      "[trigger], a woman reading in a cafe",
      "[trigger], a bowl of fruit",
    ],
  },
  object: {
    caption: "a photo of an object",
    rank: "8",
    lr: "0.0003",
    flip: false,
    "caption-dropout": "",
    "sample-prompt": [
      "a photo of [trigger] on a wooden table",
      "[trigger] in the snow",
      "a pencil drawing of [trigger]",
    ],
  },
};

/** @type {Form} */
export const FIRST = { ...PRESETS.person, trigger: "ohwx", "held-out": "0.1", "save-every": "250" };
