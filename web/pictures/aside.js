// What is beside the gallery's tiles: the pictures that are left out, and captions that have lost their tile.

/** @import { Crop } from "../types.js" */
import { send } from "../api.js";
import { action, button, h, part, render, say, showProblem } from "../dom.js";
import { count, naturally } from "../words.js";
import { allDrafts, saveDraft } from "./drafts.js";
import { Thumbnail } from "./thumbnail.js";
import { draftButtons } from "./tile.js";

/** More are listed as these are taken back, and the search finds any. */
const MAX_SHOWN = 48;

/**
 * @param {Crop[]} all
 * @param {string} text What is being searched for, in lower case.
 * @param {() => Promise<void>} reload
 */
export function showLeftOut(all, text, reload) {
  const matching = [...new Map(all.map((crop) => [crop.path, crop])).values()].filter(({ file }) =>
    file.toLowerCase().includes(text),
  );
  const shown = matching.sort((a, b) => naturally(a.file, b.file)).slice(0, MAX_SHOWN);
  part("left-out").hidden = all.length === 0;
  const rest =
    matching.length > shown.length
      ? ` The first ${MAX_SHOWN} are shown, and the search finds the others.`
      : "";
  say(
    part("left-out-count"),
    `${count(all.length, "picture")} left out. No file has been moved or deleted.${rest}`,
  );
  render(part("left-out-tiles"), shown, () =>
    shown.map((crop) => {
      const problems = h("div", { role: "alert" });
      const thumbnail = new Thumbnail(crop, problems);
      const takeBack = action(problems, () =>
        send("picture", { picture: crop.path, left_out: false }, "PUT").then(reload),
      );
      const attributes = { "data-key": crop.path, "aria-label": `Take back ${crop.file}` };
      const name = h("span", { class: "name", title: crop.file }, crop.file);
      const tile = h(
        "li",
        { class: "tile" },
        thumbnail.image,
        name,
        button(attributes, takeBack, "Take back"),
        problems,
      );
      thumbnail.loadNear(tile);
      return tile;
    }),
  );
}

/**
 * @param {(picture: string) => boolean} hasTile
 * @param {() => Promise<void>} reload
 */
export function showStrayDrafts(hasTile, reload) {
  const strays = allDrafts().filter(({ edit, problem }) => problem && !hasTile(edit.picture));
  render(part("unsaved"), strays, () =>
    strays.map((draft) => {
      const { picture, caption } = draft.edit;
      const problems = h("div");
      showProblem(
        problems,
        draft.problem,
        ...draftButtons(draft, (insists) => saveDraft(picture, insists).then(reload)),
      );
      return h(
        "li",
        {},
        h(
          "p",
          { title: picture },
          `This caption of ${draft.file} is not saved: `,
          h("q", { dir: "auto" }, caption),
        ),
        problems,
      );
    }),
  );
}
