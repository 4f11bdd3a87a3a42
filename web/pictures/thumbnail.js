// A picture as it will be cropped, which is asked for once it is in or near the window.

/** @import { Crop } from "../types.js" */
import { address, RECONNECTED, whyMissing } from "../api.js";
import { h, showProblem } from "../dom.js";

/** The server finishes a thumbnail that it has begun, so few are asked for at once, and none is dropped. */
const MAX_LOADING = 3;
/** The thumbnails in or near the window. @type {Set<Thumbnail>} */
const near = new Set();
/** @type {Set<Thumbnail>} */
const loading = new Set();
/** Those that did not come, and are asked for again once the server is back. @type {Set<Thumbnail>} */
const failed = new Set();

function loadThumbnails() {
  for (const thumbnail of near) {
    const source = sourceOf(thumbnail.crop);
    if (loading.size >= MAX_LOADING) return;
    if (loading.has(thumbnail) || thumbnail.image.getAttribute("src") === source) continue;
    loading.add(thumbnail);
    Object.assign(thumbnail.image, { src: source, hidden: false });
  }
}

addEventListener(RECONNECTED, () => {
  for (const { image } of failed) image.removeAttribute("src");
  failed.clear();
  loadThumbnails();
});

/** @param {Crop} crop */
export function sourceOf({ path, scaled, bucket, crop, stamp }) {
  const query = { path, scaled: scaled.join("x"), bucket: bucket.join("x"), stamp };
  return address("thumbnail", crop ? { ...query, crop: crop.join(",") } : query);
}

export class Thumbnail {
  /**
   * @param {Crop} crop
   * @param {Element} problems Where it says why it cannot be made.
   */
  constructor(crop, problems) {
    this.crop = crop;
    this.image = h("img", { alt: "", decoding: "async", fetchpriority: "low" });
    let hasRetried = false;
    const loadNext = () => {
      loading.delete(this);
      loadThumbnails();
    };
    this.image.addEventListener("load", () => {
      showProblem(problems, null);
      loadNext();
    });
    this.image.addEventListener("error", async () => {
      this.image.hidden = true;
      failed.add(this);
      const problem = await whyMissing(this.image.src);
      if (!problem && !hasRetried) this.image.removeAttribute("src");
      hasRetried ||= !problem;
      showProblem(problems, problem);
      loadNext();
    });
  }

  /** @param {Element} frame What holds the image, and stays in place while that is hidden. */
  loadNear(frame) {
    const onMoved = (/** @type {IntersectionObserverEntry[]} */ entries) => {
      if (entries.at(-1)?.isIntersecting) near.add(this);
      else near.delete(this);
      // Each thumbnail is told in turn, and those that have just left must not start to load.
      setTimeout(loadThumbnails);
    };
    new IntersectionObserver(onMoved, { rootMargin: "100%" }).observe(frame);
  }

  /** @param {Crop} crop */
  show(crop) {
    this.crop = crop;
    if (near.has(this)) setTimeout(loadThumbnails);
  }
}
