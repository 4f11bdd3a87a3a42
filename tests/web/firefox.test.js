// The usual path in Firefox as it is released. Playwright drives only a patched one, so Puppeteer does this.

import assert from "node:assert/strict";
import fs from "node:fs";
import { test } from "node:test";
import puppeteer from "puppeteer-core";
import { plain } from "./files.js";
import { Served } from "./served.js";

const executablePath = process.env.LORAKILN_FIREFOX;
const skip = !executablePath && "LORAKILN_FIREFOX names no Firefox";

test("Firefox adds a picture, captions it, trains, and enlarges a sample", { skip }, async (context) => {
  const served = new Served();
  context.after(() => served.close());
  await served.start();
  served.addDoodle();
  served.write("../new.png", plain(99));
  const browser = await puppeteer.launch({ browser: "firefox", executablePath, timeout: 120_000 });
  context.after(() => browser.close());
  const page = await browser.newPage();
  page.setDefaultTimeout(120_000);
  /** @type {unknown[]} */
  const faults = [];
  page.on("pageerror", (error) => faults.push(error));

  /** @type {(selector: string, text: string) => Promise<void>} */
  const type = async (selector, text) => {
    await (await page.waitForSelector(selector))?.type(text);
    await page.keyboard.press("Tab");
  };
  /** @type {(selector: string, text: string) => Promise<unknown>} */
  const shows = (selector, text) => page.waitForSelector(`${selector}::-p-text(${text})`);

  await page.setViewport({ width: 1366, height: 800 });
  await page.goto(served.url);
  for (const [id, text] of Object.entries({
    model: "model",
    data: "subject",
    resolution: "32",
    steps: "2",
  })) {
    await type(`#${id}`, text);
  }
  await shows("#forecast p", "2 steps on");
  const [chooser] = await Promise.all([page.waitForFileChooser(), page.locator("#add-files").click()]);
  await chooser.accept([served.at("../new.png")]);
  await type("[aria-label='Caption of new.png']", "a grey square");
  await shows(".saved", "Saved");
  assert.equal(served.text("subject/new.txt"), "a grey square");
  assert.deepEqual(fs.readFileSync(served.at("subject/new.png")), plain(99));

  await page.locator("#start").click();
  await shows("#run-state", "Finished");
  await page.locator("#grid [data-key='0 2']").click();
  await page.waitForFunction(
    () => document.querySelector("#viewer[open]")?.querySelector("img")?.naturalWidth === 32,
  );
  await page.locator("#viewer [type=submit]").click();
  await page.waitForSelector("#viewer:not([open])");
  assert.deepEqual(faults, []);
});
