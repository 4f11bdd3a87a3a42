// A picture as it will be cropped, which is asked for once it is in or near the window.

/** @import { Crop } from "./types.js" */
import { address, get, problemOf } from "./api.js";
import { h, showProblem } from "./dom.js";

/** The server finishes a thumbnail that it has begun, so few are asked for at once, and none is dropped. */
const MAX_LOADING = 3;
/** The thumbnails in or near the window. @type {Set<Thumbnail>} */
const near = new Set();
/** @type {Set<Thumbnail>} */
const loading = new Set();

function loadThumbnails() {
  for (const thumbnail of near) {
    const source = address("thumbnail", thumbnail.query());
    if (loading.size >= MAX_LOADING) return;
    if (loading.has(thumbnail) || thumbnail.image.getAttribute("src") === source) continue;
    loading.add(thumbnail);
    Object.assign(thumbnail.image, { src: source, hidden: false });
  }
}

export class Thumbnail {
  /**
   * @param {Crop} crop
   * @param {Element} problem Where it says why it cannot be made.
   */
  constructor(crop, problem) {
    this.crop = crop;
    this.image = h("img", { alt: "", decoding: "async", fetchpriority: "low" });
    const loadNext = () => {
      loading.delete(this);
      loadThumbnails();
    };
    this.image.addEventListener("load", loadNext);
    this.image.addEventListener("error", () => {
      loadNext();
      this.image.hidden = true;
      get("thumbnail", this.query()).catch((error) => showProblem(problem, problemOf(error)));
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

  query() {
    const { path, scaled, bucket, stamp } = this.crop;
    return { path, scaled: scaled.join("x"), bucket: bucket.join("x"), stamp };
  }

  /** @param {Crop} crop */
  show(crop) {
    this.crop = crop;
    if (near.has(this)) setTimeout(loadThumbnails);
  }
}
