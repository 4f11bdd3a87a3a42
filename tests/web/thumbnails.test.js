// The gallery's requests for thumbnails, which the server cannot call off.

import assert from "node:assert/strict";
import { test } from "node:test";
import { open } from "./support.js";

test("turning pages asks for no thumbnail of a page that was passed", async (context) => {
  const { site, page } = await open(context);
  site.addPictures(200);

  // The server seems slow, until it is released.
  let release = () => {};
  const released = new Promise((resolve) => {
    release = () => resolve(null);
  });
  /** @type {number[]} */
  const asked = [];
  await page.route("**/api/thumbnail*", async (route) => {
    asked.push(Number(/(\d{5})\.png/.exec(route.request().url())?.[1]));
    await released;
    await route.continue();
  });

  await page.goto(site.url);
  await site.fill("Picture folder", "many");
  await site.shows("#page-range", "1–48 of 200");
  const first = page.locator(".tile img").first();
  await first.scrollIntoViewIfNeeded();
  await page.locator(".tile img[src]").nth(2).waitFor();
  for (let turn = 0; turn < 3; turn++) await site.press("Next page");
  await site.shows("#page-range", "145–192 of 200");
  await first.scrollIntoViewIfNeeded();

  release();
  await page.waitForFunction(() => {
    const image = document.querySelector(".tile img");
    return image instanceof HTMLImageElement && image.naturalWidth > 0;
  });
  assert.equal(asked.filter((number) => number < 144).length, 3);
});
