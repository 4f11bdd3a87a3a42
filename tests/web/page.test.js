// The page in headless Chromium, used as a person would use it.

/** @import { Site } from "./support.js" */
import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { header } from "./files.js";
import { PROJECT } from "./served.js";
import { open } from "./support.js";

const MARKUP = `<img src=x onerror="document.title='broken'"><b>bold</b> &amp; </textarea>`;

/** @param {Site} site */
async function shownStep(site) {
  return Number(/Step (\d+)/.exec(await site.page.locator("#run-step").innerText())?.[1]);
}

test("an empty page leads to a trained Doodle LoRA", async (context) => {
  const { site, page } = await open(context);
  await page.goto(site.url);
  await site.shows("#runs", "No runs yet");
  await site.press("Start training");
  await site.shows("#start-problem", "No model is chosen");
  await site.press("Fill in the demo");
  await site.shows("#gallery-summary", "12 pictures in 1 bucket, at 128 px");
  await site.shows("#forecast", "300 steps on cpu");

  const caption = "a sks on a blue background, smiling";
  await site.fill("Caption of 01.png", caption);
  await site.shows(".saved", "Saved");
  assert.equal(fs.readFileSync(site.at("lorakiln-demo/doodle-subject/01.txt"), "utf8").trim(), caption);

  await site.fill("Steps", "150");
  await site.press("Start training");
  await site.shows("#run-step", /Step [1-9]\d* of 150/);
  await page.reload();
  await site.shows("#run-state", "Running");
  await site.shows("#run-time", /About .* left/);
  await site.shows("#memory", /Host, planned peak\d+ MiB of/);
  await site.shows("#memory", /Host, in use now\d+ MiB of/);
  await site.shows("#placement", /In memory: \d+ stages/);

  await site.press("Stop");
  await site.shows("#run-state", "Stopped");
  await page.getByRole("button", { name: "Start afresh" }).waitFor();
  const stoppedAt = await shownStep(site);
  assert(stoppedAt > 0 && stoppedAt < 150, `stopped at ${stoppedAt}`);
  await site.press("Resume");
  await site.shows("#happenings", "Resuming after step");
  const kept = Number(/Resuming after step (\d+)/.exec(await page.locator("#happenings").innerText())?.[1]);
  assert.equal(kept, stoppedAt);
  await site.shows("#run-state", "Finished");
  await site.shows("#loss", /Held out [\d.]+ at step 150/);

  const heads = await page.locator("#grid thead th div").allInnerTexts();
  const saves = [...new Set([50, 100, 150, stoppedAt])].sort((a, b) => a - b);
  assert.deepEqual(heads, ["Base model", ...saves.map((step) => `Step ${step}`)]);
  assert.equal(await page.locator("#grid img").count(), 4 * 4);
  await page.locator("#grid button").first().click();
  const base = await site.pixels("#viewer-picture");
  for (let column = 0; column < 3; column++) await page.keyboard.press("ArrowRight");
  await site.shows("#viewer-title", "Step 150");
  const trained = await site.pixels("#viewer-picture");
  assert.notDeepEqual(trained, base);
  await page.keyboard.press("Escape");

  // The first prompt with the run's seed gives the grid's pictures again, so the strength is heeded.
  await page.getByLabel("Saved step").selectOption({ label: "Step 100" });
  await page.getByLabel("Strength", { exact: true }).fill("0");
  await site.press("Draw");
  await site.shows("#trials li:first-child:has(img)", "Step 100 at 0");
  assert.deepEqual(await site.pixels("#trials img"), base);
  await page.getByLabel("Strength", { exact: true }).fill("1");
  await site.press("Draw");
  await site.shows("#trials li:first-child:has(img)", "Step 100 at 1");
  assert.notDeepEqual(await site.pixels("#trials img"), base);

  for (const [link, name] of [
    ["Download LoRA, step 150", "sks.safetensors"],
    ["Download step 100", "sks-step00000100.safetensors"],
  ]) {
    const download = await site.download(page.getByRole("link", { name: link }).first());
    assert.deepEqual(download, { name, bytes: fs.readFileSync(site.at(`lorakiln-demo/${name}`)) });
    const entries = header(download.bytes);
    assert(Object.keys(entries).some((key) => key.endsWith(".lora_up.weight")));
    assert.match(entries.__metadata__.ss_tag_frequency, /smiling/);
  }

  await page.setViewportSize({ width: 360, height: 740 });
  assert(await site.fitsItsWidth());

  // The report is whole with nothing beside it.
  fs.renameSync(site.at("lorakiln-demo/sks.report.html"), site.at("alone.html"));
  await page.goto(pathToFileURL(site.at("alone.html")).href);
  const widths = await page.evaluate(() => [...document.images].map((image) => image.naturalWidth));
  assert.deepEqual(widths, Array(4 * 4).fill(128));
});

test("a run is saved as it goes, resumed with another caption, and started afresh", async (context) => {
  const { site, page } = await open(context);
  site.addDoodle();
  await page.goto(site.url);
  await site.fill("Model", "model");
  await site.fill("Picture folder", "subject");
  await site.fill("Steps", "100000");
  await site.fill("Name", "me");
  await site.press("Start training");
  await site.press("Save and sample now");
  await site.shows("#grid thead", /Step \d+/);
  await page.setViewportSize({ width: 360, height: 740 });
  assert(await site.fitsItsWidth());
  await site.press("Stop");
  await site.shows("#run-state", "Stopped");

  fs.writeFileSync(site.at("subject/01.txt"), "a sks, mended");
  await site.press("Resume");
  await site.shows("#happenings", /Continuing after step.*01\.txt/);
  await site.press("Stop");
  await site.press("Start afresh");
  await site.shows("#happenings", "me.old-1");
});

test("a scored run shows each step's figures, and names the save that it recommends", async (context) => {
  const { site, page } = await open(context);
  site.addDoodle();
  await page.goto(site.url);
  await site.fill("Model", "model");
  await site.fill("Picture folder", "subject");
  await page.locator('[name="steps"]').fill("6");
  await page.locator('[name="save-every"]').fill("3");
  await page.locator('[name="sample-prompt"]').fill("a sks");
  await page.getByLabel("Score the samples").check();
  await site.shows("body", /will download DINOv2/i);
  site.addScorer();
  await site.press("Start training");
  await site.shows("#recommended", /Step [36] is recommended, as it/);
  const advised = await site.download(page.getByRole("link", { name: /Download the recommended step/ }));
  await site.shows("#recommended", `Step ${header(advised.bytes).__metadata__.ss_steps} is`);
  assert.equal(
    await page
      .locator("#grid")
      .getByText(/Likeness -?\d\.\d{3}/)
      .count(),
    3,
  );
});

test("an edit is set up from separate files, shown in pairs, and tried with another reference", async (context) => {
  const { site, page } = await open(context);
  site.addDoodle();
  fs.cpSync(path.join(PROJECT, "tests/fixtures/families/klein"), site.at("klein"), { recursive: true });
  for (const part of ["text_encoder", "tokenizer"]) fs.renameSync(site.at(`klein/${part}`), site.at(part));
  fs.cpSync(site.at("subject"), site.at("before"), { recursive: true });
  fs.rmSync(site.at("before/03.png"));

  await page.goto(site.url);
  await site.fill("Model", "klein");
  await site.fill("Picture folder", "subject");
  await site.fill("Resolution", "32");
  await site.fill("Steps", "2");
  await page.getByLabel("Sample prompts").fill("make it red");
  await site.shows("#forecast-problem", "“Qwen3 text encoder”");
  await site.unfold("Separate model files");
  await site.fill("Qwen3 text encoder", "text_encoder/model.safetensors");
  await site.fill("Qwen’s tokenizer", "tokenizer");
  await site.shows("#forecast", "2 steps on cpu");

  await site.unfold("Turbo and other distilled models");
  await page.getByLabel("Distilled").selectOption("Yes");
  await site.shows("#forecast", "“Training adapters”");
  await site.fill("Training adapters, one a line", "klein/lora.safetensors:0.5");
  await site.unfold("As a command");
  await site.shows("#command", /--distilled=true .*--base-lora \S+lora\.safetensors:0\.5/);

  await site.unfold("Editing");
  await site.press("Browse: Reference folders");
  await site.browse(site.at(""), "before");
  await site.press("Use this folder");
  await site.shows("#gallery-notes", "03.png is left out");
  const pair = page.getByRole("list", { name: "References of 00.png" });
  await pair.scrollIntoViewIfNeeded();
  assert.match(String(await pair.textContent()), /From before.00\.png at 32×32/);
  await pair.locator("img[src]").evaluate((/** @type {HTMLImageElement} */ image) => image.decode());
  await site.press("Browse: References for samples");
  await site.browse(site.at(""), "before", "01.png");
  await site.shows("#command", /--sample-reference \S+01\.png/);
  await page.setViewportSize({ width: 360, height: 740 });
  assert(await site.fitsItsWidth());

  await site.press("Start training");
  await site.shows("#run-state", "Finished");
  const references = page.getByLabel("References, one a line");
  assert.equal(await references.inputValue(), site.at("before/01.png"));
  await references.fill("../elsewhere.png");
  await site.press("Draw");
  await site.shows("#trial-problem", "leads outside the folders");
  await references.fill("before/02.png");
  await site.press("Draw");
  await site.shows("#trials li:has(img)", "From 02.png");
  assert(await site.fitsItsWidth());
});

test("markup in captions, names and prompts is shown as typed", async (context) => {
  const { site, page } = await open(context);
  site.addDoodle();
  const name = process.platform === "win32" ? "&lt;b&gt;" : "<b>&lt;";
  fs.writeFileSync(site.at("subject/01.txt"), MARKUP);
  fs.renameSync(site.at("subject/02.png"), site.at(`subject/${name}.png`));
  fs.writeFileSync(site.at(`subject/${name}.jpg`), "");
  const injected = () => page.locator("b:text-is('bold'), img[src='x']").count();

  await page.goto(site.url);
  await site.fill("Model", "model");
  await site.fill("Picture folder", "subject");
  await site.shows(".tile q", `ohwx, ${MARKUP}`);
  assert.equal(await page.getByLabel("Caption of 01.png").inputValue(), MARKUP);
  await site.shows(".tile .name", `${name}.png`);
  await site.shows("#gallery-notes", `${name}.jpg is left out, as it is empty`);
  await site.fill("Caption of 00.png", `${MARKUP}!`);
  await site.shows(".tile q", `ohwx, ${MARKUP}!`);
  assert.equal(fs.readFileSync(site.at("subject/00.txt"), "utf8").trim(), `${MARKUP}!`);
  assert.equal(await injected(), 0);

  await site.fill("Steps", "2");
  await site.fill("Name", name);
  await page.getByLabel("Sample prompts").fill(MARKUP);
  await site.press("Start training");
  await site.shows("#run-state", "Finished");
  assert.equal(await page.locator("#run-name").innerText(), name);
  assert.equal(await page.locator("#grid tbody th").innerText(), MARKUP);
  await site.shows("#happenings", `${name}.jpg`);
  assert.equal(await injected(), 0);

  await page.goto(
    new URL(`${await page.getByRole("link", { name: "Report" }).getAttribute("href")}`, site.url).href,
  );
  assert.equal(await page.locator("h1").innerText(), name);
  assert.equal(await page.locator("th[scope=row]").innerText(), MARKUP);
  assert.equal(await injected(), 0);
});

test("a run is set up and judged by keyboard alone, behind a token", async (context) => {
  const { site, page } = await open(context, { flags: ["--token", "a-token-for-this-test"] });
  site.addDoodle();
  assert.equal((await page.goto(new URL("/", site.url).href))?.status(), 401);
  await page.goto(site.url);
  assert(!page.url().includes("token"));

  /** @param {string} selector */
  const tabTo = async (selector) => {
    const wanted = page.locator(selector).first();
    await wanted.waitFor();
    for (let presses = 0; presses < 100; presses++) {
      if (await wanted.evaluate((own) => own === document.activeElement)) return;
      await page.keyboard.press("Tab");
    }
    assert.fail(`Tab never reaches ${selector}`);
  };
  /** @param {string} selector */
  const enter = async (selector) => {
    await tabTo(selector);
    await page.keyboard.press("Enter");
  };

  await enter("[data-browse=model]");
  await enter("#picker-list button:has-text('served')");
  await enter("#picker-list button:has(span:text-is('model'))");
  await enter("[data-browse=data]");
  await enter("#picker-list button:has-text('served')");
  await enter("#picker-list button:has(span:text-is('subject'))");
  await site.shows("#picker-count", "12 pictures here");
  await enter("#picker-use");
  await site.shows("#forecast", "steps on cpu");
  const host = () => page.locator("#forecast .meter progress").getAttribute("value");
  const before = await host();

  await tabTo("[name=recipe]");
  await page.keyboard.press("ArrowRight");
  await tabTo("[name=steps]");
  await page.keyboard.type("2");
  await site.shows("#forecast", "2 steps on cpu");
  assert.notEqual(await host(), before, "the forecast follows the preset's rank");
  await enter("summary:text-is('As a command')");
  await site.shows("#command", /^lorakiln train .*--steps 2 --rank 32 .*--flip/);

  await tabTo(".tile textarea");
  await page.keyboard.type("unwanted");
  await page.keyboard.press("Escape");
  await page.keyboard.press("ControlOrMeta+a");
  await page.keyboard.type("typed");
  await page.keyboard.press("Enter");
  await site.shows(".saved", "Saved");
  assert.equal(fs.readFileSync(site.at("subject/00.txt"), "utf8").trim(), "typed");

  await enter("#start");
  await site.shows("#run-state", "Finished");
  await tabTo("#grid button");
  for (const key of ["ArrowRight", "ArrowDown", "Enter"]) await page.keyboard.press(key);
  await site.shows("#viewer p", "Step 2 ohwx, a woman reading in a cafe");
  await page.keyboard.press("Escape");
  assert.equal(await page.evaluate(() => document.activeElement?.getAttribute("data-key")), "1 2");
});

test("5,000 pictures and 100,000 steps make a page of the usual size", async (context) => {
  const { site, page } = await open(context);
  site.addDoodle();
  site.addPictures(5000);
  site.addLongRun(100_000);
  const elements = () => page.evaluate(() => document.querySelectorAll("*").length);

  await page.goto(site.url);
  await site.fill("Model", "model");
  await site.fill("Picture folder", "many");
  await site.shows("#page-range", "1–48 of 5,000");
  await site.press("Previous page");
  await site.shows(".tile", "04999.png");
  await page.getByLabel("Search").fill("number 2500");
  await site.shows("#page-range", "1–1 of 1");
  await page.getByLabel("Search").fill("");
  await site.shows("#page-range", "1–48 of 5,000");
  assert((await elements()) < 2000);
  await page.setViewportSize({ width: 360, height: 740 });
  assert(await site.fitsItsWidth());

  await page.getByRole("link", { name: "long" }).click();
  await site.shows("#run-step", "Step 100,000 of 100,000");
  await site.shows("#loss", "at step 100,000");
  const points = (await page.locator("polyline.training").getAttribute("points"))?.split(" ").length ?? 0;
  assert(points > 300 && points <= 600, `${points} points`);
  assert((await elements()) < 2000);
});

test("the demo starts with one click, and a second waits for the first", async (context) => {
  const { site, page } = await open(context);
  await page.goto(site.url);
  await site.press("Run the demo");
  await site.shows("#run-step", /Step [1-9]/);
  await page.getByRole("link", { name: "New run", exact: true }).click();
  await site.press("Run the demo");
  await site.shows("#run-name", "sks-2");
  await site.shows("#run-state", "Queued");
  await site.shows("#runs", "Queued · next");
  await site.press("Stop");
  await site.shows("#run-state", "Stopped");
  await site.shows("#runs", "Running");
  await page.getByRole("link", { name: "Running" }).click();
  await site.shows("#run-state", "Running");
  await site.press("Stop");
  await site.shows("#run-state", "Stopped");
});
