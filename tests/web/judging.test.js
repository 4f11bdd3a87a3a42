// Looking at a run's pictures, trying prompts, comparing runs, and making copies to share.

import assert from "node:assert/strict";
import fs from "node:fs";
import { test } from "node:test";
import { header } from "./files.js";
import { open } from "./support.js";

test("an enlarged picture closes, fits a phone, follows the run and keeps the keyboard's place", async (context) => {
  const { site, page } = await open(context);
  site.addDoodle();
  const words = `--save-every 1 --sample-every 2 --sample-prompt ${"a+very+long+prompt+".repeat(12)}`;
  site.train("me", `--steps 2 ${words}`);
  await site.openRun("me");
  await site.shows("#grid", "This step was saved, and no pictures were due");
  const viewer = page.locator("#viewer");
  const first = page.locator("#grid button").first();
  const close = { 390: () => site.press("Close"), 844: () => page.goBack() };
  for (const [width, height] of /** @type {const} */ ([
    [390, 720],
    [844, 390],
  ])) {
    await page.setViewportSize({ width, height });
    await first.click();
    for (const part of await viewer.locator("img, button").all()) {
      const box = await part.boundingBox();
      assert(box && box.x >= 0 && box.y >= 0 && box.x + box.width <= width && box.y + box.height <= height);
    }
    assert(((await viewer.locator("img").boundingBox())?.height ?? 0) > 280);
    await close[width]();
    await viewer.waitFor({ state: "hidden" });
    await page.waitForFunction(() => !history.state);
    await site.shows("#run-name", "me");
  }

  await first.click();
  await site.press("Next picture");
  site.train("me", `--steps 4 ${words}`);
  await site.press("Next picture");
  await site.shows("#viewer-title", "Step 4");
  await page.keyboard.press("Escape");
  await page.locator("#grid button[tabindex='0']:focus img[alt^='Step 4']").waitFor();

  fs.rmSync(site.at("me-samples/step00000004-1.png"));
  await (await page.context().newCDPSession(page)).send("Network.clearBrowserCache");
  await page.setViewportSize({ width: 1366, height: 800 });
  await page.reload();
  await site.shows("#grid", "Its file is gone");
});

test("a trial of a row's prompt is that row's picture, and the loss is the report's", async (context) => {
  const { site, page } = await open(context);
  site.addDoodle();
  const long = "a sks ".repeat(60).trim();
  site.write("prompts.txt", `a cat\n${long}\na sks --w 48 --h 32 --s 5 --l 3 --n blurry`);
  // A run draws with its weights as they are, which a save in f16 would round.
  site.train("me", "--steps 30 --seed 7 --sample-prompts prompts.txt --set saving.precision=f32");
  await site.openRun("me");
  const tried = "#trials li:first-child:has(img)";
  for (const [row, prompt] of [
    [3, "a sks"],
    [2, long],
  ]) {
    await page.getByLabel("Prompt", { exact: true }).fill(String(prompt));
    await site.press("Draw");
    await site.shows(tried, String(prompt));
    assert.deepEqual(
      await site.pixels(`${tried} img`),
      await site.pixels(`#grid tbody tr:nth-child(${row}) td:last-child img`),
    );
  }
  await site.shows(tried, "Only the first 75 tokens count");
  await page.getByLabel("Strength", { exact: true }).fill("0.7");
  await site.press("Draw");
  await site.shows(`${tried} small`, /^Step 30 at 0\.7$/);

  const loss = /Training (\S+) at step 30/.exec(await page.locator("#loss").innerText())?.[1];
  assert(site.text("me.report.html").includes(`Training, ending at ${loss}<`), loss);
  await page.getByRole("link", { name: "New run from these settings" }).click();
  await site.shows("#forecast", /The sample prompt .* is cut after 75/);
});

test("a grid is drawn, a save is resized and stripped, and runs are compared", async (context) => {
  const { site, page } = await open(context);
  site.addDoodle();
  site.train("one", "--steps 3 --rank 8 --save-every 1 --sample-every 1 --sample-prompt a+sks");
  site.train("two", "--steps 2 --rank 4 --sample-prompt a+sks --sample-prompt a+cat");
  await site.openRun("one");
  await page.locator("#sheet-saves").getByLabel("Step 2").uncheck();
  await site.fill("Strengths", "0,5");
  await site.press("Draw the grid");
  await site.shows("#sheet-problem", "“Strengths” cannot be 0,5");
  await site.fill("Strengths", "0.5, 1");
  await site.fill("Prompts, one a line", "a dog\na sks");
  await site.press("Draw the grid");
  const sheet = await site.download(page.getByRole("link", { name: "Download the grid" }));
  const saves = "--lora one-step00000001.safetensors --lora one.safetensors";
  site.run(
    `sample --grid one.safetensors ${saves} --strength 0.5,1 --prompt a+dog --prompt a+sks --out own.png`,
  );
  assert(sheet.bytes.equals(fs.readFileSync(site.at("own.png"))));

  await site.press("Resize or strip");
  await page.locator("dialog.question select").selectOption("Step 2");
  await page.getByLabel("Lower rank").fill("2");
  await page.getByLabel("Strip the captions").check();
  const copy = await site.download(page.getByRole("button", { name: "Make and download" }));
  const { __metadata__, ...tensors } = header(copy.bytes);
  const ranks = Object.keys(tensors)
    .filter((key) => key.includes("lora_down"))
    .map((key) => tensors[key].shape[0]);
  assert.deepEqual(
    [copy.name, Math.max(...ranks), __metadata__.ss_tag_frequency],
    ["one-step00000002-rank2.safetensors", 2, undefined],
  );
  await site.shows("#copy-task", /It keeps [\d.]+%/);

  await page.getByRole("link", { name: "Compare" }).click();
  await site.shows("#differences", "Rank48");
  await site.shows("#loss", /two: [\d.]+ at step 2.*one: [\d.]+ at step 3/);
  await site.shows("#grid", "This run has no such prompt");
  await page.getByLabel("Step of one").selectOption("Step 1");
  await page.getByAltText("one, step 1: a sks").click();
  await site.press("Previous picture");
  await site.shows("#viewer-title", "two, step 2");
  await site.press("Close");
  await page.setViewportSize({ width: 360, height: 740 });
  assert(await site.fitsItsWidth());
  await page.getByLabel("two, in served").uncheck();
  await site.shows("#loss", "Training");
});
