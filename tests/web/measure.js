// Times the page with 5,000 pictures and 100,000 steps. docs/performance.md has the figures.

import fs from "node:fs";
import { stepEvent } from "./served.js";
import { Site } from "./support.js";

const site = await Site.open();
const { page } = site;

/**
 * Prints how long `work` takes, the gaps between frames meanwhile, and the longest task of the page.
 * @param {string} name
 * @param {() => Promise<unknown>} work
 */
async function measure(name, work) {
  const watch = await page.evaluateHandle(() => {
    /** @type {{ frames: number[], tasks: number[], isOver: boolean }} */
    const seen = { frames: [], tasks: [], isOver: false };
    const observer = new PerformanceObserver((list) =>
      seen.tasks.push(...list.getEntries().map((own) => own.duration)),
    );
    observer.observe({ type: "longtask" });
    /** @param {number} time */
    const frame = (time) => {
      seen.frames.push(time);
      if (seen.isOver) observer.disconnect();
      else requestAnimationFrame(frame);
    };
    requestAnimationFrame(frame);
    return seen;
  });
  const start = performance.now();
  await work();
  const seconds = (performance.now() - start) / 1000;
  const { frames, tasks } = await watch.evaluate((seen) => Object.assign(seen, { isOver: true }));
  const gaps = frames
    .slice(1)
    .map((time, place) => time - frames[place])
    .sort((a, b) => a - b);
  const gap = (/** @type {number} */ share) => gaps[Math.floor(share * (gaps.length - 1))]?.toFixed(0);
  const task = tasks.length > 0 ? `${Math.max(...tasks).toFixed(0)} ms` : "under 50 ms";
  console.log(
    `${name}: ${seconds.toFixed(2)} s; frames ${gap(0.5)} ms, 95% within ${gap(0.95)} ms; longest task ${task}`,
  );
}

/**
 * Playwright's own waiting looks too seldom to time with.
 * @param {string} selector
 * @param {string} text
 */
function shows(selector, text) {
  return page.waitForFunction(
    ([own, wanted]) => document.querySelector(own)?.textContent?.includes(wanted),
    [selector, text],
  );
}

try {
  site.addDoodle();
  await page.setContent("<body style='margin:0;height:100vh;background:conic-gradient(red,gold,teal,red)'>");
  site.addPictures(5000, await page.screenshot({ type: "jpeg", quality: 90 }));
  site.addLongRun(100_000);
  await page.goto(site.url);
  await page.locator("#runs a").waitFor();
  await site.fill("Model", "model");
  await site.fill("Resolution", "512");

  await measure("List 5,000 pictures", async () => {
    await site.fill("Picture folder", "many");
    await shows("#page-range", "of 5,000");
  });
  await shows("#forecast", "steps on");
  await measure("Follow a change in the forecast", async () => {
    await site.fill("Steps", "77");
    await shows("#forecast", "77 steps");
  });
  await page.locator("#page-on").scrollIntoViewIfNeeded();
  await page.locator("#page-on").focus();
  await measure("Turn ten pages", async () => {
    for (let turn = 0; turn < 10; turn++) await page.keyboard.press("Enter");
    await shows("#page-range", "481–528");
  });
  await measure("Scroll through a page, as its pictures load", async () => {
    for (let notch = 0; notch < 40; notch++) await page.mouse.wheel(0, 50);
    await page.waitForFunction(() =>
      [...document.querySelectorAll("img")].every((own) => own.complete || !own.checkVisibility()),
    );
  });
  await measure("Edit a caption, until the list has it", async () => {
    await page.locator(".tile textarea").first().fill("edited");
    await page.keyboard.press("Enter");
    await shows(".tile q", "edited");
  });
  await measure("Search, typing 11 letters", async () => {
    await page.locator("#search").pressSequentially("number 2500");
    await shows("#page-range", "1–1 of 1");
  });

  await measure("Open a run of 100,000 steps", async () => {
    await page.locator("#runs a").click();
    await shows("#loss", "at step 100,000");
  });
  await measure("Follow it for 5 s, at 50 steps a second", async () => {
    for (let step = 100_001; step <= 100_250; step++) {
      fs.appendFileSync(site.at("long.journal"), `${JSON.stringify(stepEvent(step))}\n`);
      await new Promise((resolve) => setTimeout(resolve, 20));
    }
  });
  const answer = await page.request.get(page.url().replace("#run/", "api/runs/"));
  console.log(`Each second's answer is ${Math.round((await answer.body()).length / 1024)} KiB`);
} finally {
  await site.close();
}
