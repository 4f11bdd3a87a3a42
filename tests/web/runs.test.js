// The list of runs, and stopping, extending, reusing and removing one.

import assert from "node:assert/strict";
import fs from "node:fs";
import { test } from "node:test";
import { header } from "./files.js";
import { open, openForm } from "./support.js";

test("a run gets more steps, lends its settings, and is removed with or without its files", async (context) => {
  const { site, page } = await open(context);
  site.addDoodle();
  site.train("me", "--steps 2 --rank 3 --sample-prompt a+sks --set loss.kind=l1");
  await site.openRun("me");
  await site.press("More steps");
  await page.getByLabel("Steps to add").fill("3");
  await site.press("Train on");
  await page.getByRole("link", { name: "Download LoRA, step 5" }).waitFor();
  assert.deepEqual(await page.locator("#grid thead th div").allInnerTexts(), [
    "Base model",
    "Step 2",
    "Step 5",
  ]);

  await page.getByRole("link", { name: "New run from these settings" }).click();
  await site.shows("#forecast", "5 steps");
  assert.equal(await page.getByLabel("Name", { exact: true }).inputValue(), "me-2");
  await site.press("Start training");
  await site.shows("#run-state", "Finished");
  await site.unfold("Its config");
  await site.shows("#run-config", /rank = 3.*kind = "l1"/s);

  site.write("me-2-samples/note.txt", "mine");
  await site.press("Remove");
  await site.press("Delete its files");
  await site.shows("#news", "me-2 is removed");
  await site.openRun("me");
  const lora = fs.readFileSync(site.at("me.safetensors"));
  await site.press("Remove");
  await site.press("Keep its files");
  await site.shows("#runs", "No runs yet");
  assert.deepEqual(fs.readdirSync(site.at("")), ["me-2-samples", "me.kept", "model", "subject"]);
  assert.deepEqual(fs.readdirSync(site.at("me-2-samples")), ["note.txt"]);
  assert.deepEqual(fs.readFileSync(site.at("me.kept/me.safetensors")), lora);

  await site.fill("Name", "me");
  await site.press("Start training");
  await site.shows("#run-state", "Finished");
  await site.shows("#happenings", "Nothing has gone wrong");
});

test("the list has dates, folders, whole names, and runs from elsewhere", async (context) => {
  const { site, page } = await open(context);
  site.addDoodle();
  await page.goto(site.url);
  await site.shows("#runs", "No runs yet");
  const name = "a-very-long-name-for-a-run-that-differs-only-at-its-end-v2";
  fs.mkdirSync(site.at("first"));
  site.train(`first/${name}`, "--steps 1", { LORAKILN_CACHE: site.at("../another-cache") });
  await site.shows("#runs", new RegExp(`${new Date().getFullYear()}.*In first`));
  fs.cpSync(site.at("first"), site.at("copy"), { recursive: true });
  await site.shows("#runs", "In copy");
  const shown = page.locator("#runs").getByText(name).first();
  assert(
    await shown.evaluate(
      (own) => own.scrollWidth <= own.clientWidth && own.getBoundingClientRect().right < 250,
    ),
  );
});

test("queued runs have their places, and one that fails says so, also after a resume", async (context) => {
  const { site, page } = await open(context);
  site.addDoodle();
  fs.cpSync(site.at("subject"), site.at("gone"), { recursive: true });
  for (const [name, data, steps] of [
    ["long", "subject", 100000],
    ["doomed", "gone", 2],
    ["last", "subject", 1],
  ]) {
    await page.request.post(`${site.url}api/runs`, {
      data: { model: "model", data, steps, resolution: 32, out: `${name}.safetensors` },
    });
  }
  fs.renameSync(site.at("gone"), site.at("away"));
  await site.openRun("long");
  await site.shows("#runs", /lastQueued · place 2.*doomedQueued · next/);
  await site.press("Stop");

  await site.openRun("doomed");
  await site.shows("#happenings", /The run failed.*does not exist/);
  fs.renameSync(site.at("away"), site.at("gone"));
  await site.press("Resume");
  await site.shows("#run-state", "Finished");
  await site.shows("#happenings", /The run failed.*does not exist/);
});

test("a double click is one action, time counts the samples, and a stop loses no picture", async (context) => {
  const { site, page } = await openForm(context);
  /** @type {string[]} */
  const asked = [];
  page.on(
    "request",
    (request) => request.method() === "POST" && asked.push(request.url().split("/").at(-1) ?? ""),
  );
  const twice = (/** @type {string} */ name) =>
    page.getByRole("button", { name, exact: true }).dblclick({ delay: 150 });
  site.write("a/b/c/d.txt", "");
  await site.press("Browse: Save in");
  await site.browse(site.at(""));
  await page.locator("#picker-list button:has(span:text-is('a'))").dblclick({ delay: 150 });
  await site.press("Use this folder");
  assert.equal(await page.locator("#out-folder").inputValue(), site.at("a"));

  await site.fill("Steps", "1000");
  await site.fill("Save every N steps", "1");
  await site.fill("Sample prompts, one a line", "a sks\na cat");
  await site.press("Start training");
  await site.shows("#run-step", /Step ([3-9]|\d\d+) of/);
  const run = await (await page.request.get(page.url().replace("#run/", "api/runs/"))).json();
  assert(run.seconds_left > 2 * run.seconds_per_step * (1000 - run.step), "most of the time goes to drawing");
  await site.shows("#run-time", /About .* left/);

  await twice("Stop");
  await site.shows("#run-state", "Stopped");
  assert.doesNotMatch(await page.locator("#run-time").innerText(), /left/);
  const step = Number(/\d+/.exec(await page.locator("#run-step").innerText()));
  // As if the stop had come between the step's two pictures.
  fs.rmSync(site.at(`a/subject-samples/step${String(step).padStart(8, "0")}-2.png`), { force: true });
  await twice("Resume");
  await page.getByAltText(`Step ${step + 1}: a cat`).waitFor({ state: "attached" });
  await site.press("Stop");
  await site.shows("#run-state", "Stopped");
  await page.reload();
  assert.equal((await site.pixels(`img[alt='Step ${step}: a cat']`)).width, 32);

  await twice("Draw");
  await page.locator("#trials img").waitFor();
  assert.deepEqual(
    asked.filter((route) => /stop|continue|trials/.test(route)),
    ["stop", "continue", "stop", "trials"],
  );
  assert.equal(await page.locator(".problem").count(), 0);
});

test("pictures that were asked for come after a stop too", async (context) => {
  const { site, page } = await open(context);
  site.addDoodle();
  const slow = { "samples.prompts": "prompt = 'a sks', steps = 400", "samples.skip_first": true };
  const data = {
    model: "model",
    data: "subject",
    steps: 100000,
    resolution: 32,
    out: "me.safetensors",
    ...slow,
  };
  await page.request.post(`${site.url}api/runs`, { data });
  await site.openRun("me");
  await site.press("Save and sample now");
  await site.shows("#grid", "Drawing…");
  await site.press("Stop");
  await site.shows("#grid", "The run stopped here");
  await site.press("Resume");
  await page.locator("#grid img").waitFor();
});

test("each download names its step, and is never another step's or another run's", async (context) => {
  const { site, page } = await open(context);
  site.addDoodle();
  site.train("me", "--steps 2 --sample-prompt a+sks");
  await site.openRun("me");
  await site.press("Draw");
  const link = page.locator("#trials").getByRole("link", { name: "Download step 2" });
  const first = (await site.download(link)).bytes;
  site.train("me", "--steps 3 --sample-prompt a+sks");
  await page.getByRole("link", { name: "Download LoRA, step 3" }).waitFor();
  assert.deepEqual((await site.download(link)).bytes, first);

  fs.renameSync(site.at("me.safetensors"), site.at("moved.safetensors"));
  await site.shows("#run-problem", "The final LoRA, me.safetensors, is gone");
  const left = await site.download(page.locator("#actions").getByRole("link", { name: "Download step 3" }));
  assert.equal(header(left.bytes).__metadata__.ss_steps, "3");

  await site.press("Draw the grid");
  await page.locator("#sheet img").waitFor();
  const sample = await site.pixels("#grid img");
  site.train("me", "--steps 2 --seed 1 --restart --sample-prompt a+sks");
  await site.shows("#trials", "Its save is no longer this run’s");
  assert.deepEqual([await link.count(), await page.locator("#sheet img").count()], [0, 0]);
  await site.shows("#run-state", "Finished");
  assert.notDeepEqual(await site.pixels("#grid img"), sample);
});

test("a run on several devices shows each one's share, and the form offers all the cards", async (context) => {
  const { site, page } = await open(context);
  site.addDoodle();
  site.train("me", "--steps 1 --batch 4");
  const lines = site
    .text("me.journal")
    .split("\n")
    .map((line) => JSON.parse(line));
  const plan = lines.find(({ event }) => event === "plan");
  const card = {
    ...plan.replicas[0],
    device: "cuda:1",
    name: "<b>Card</b>",
    vram_bytes: 2 ** 30,
    vram_budget_bytes: 2 ** 32,
  };
  plan.replicas = [
    { ...card, host: "node1", share: 4, seconds_per_picture: 0.254 },
    { ...card, host: "node2", rank: 1, share: 0, seconds_per_picture: null },
  ];
  site.write("two.journal", lines.map((line) => `${JSON.stringify(line)}\n`).join(""));
  await site.openRun("two");
  await site.shows("main", /cuda:1 \(<b>Card<\/b>\), rank 0 on node1\s*4 of 4\s*0.25 s\s*1(\.0+)? GiB of 4/);
  await site.shows("main", /rank 1 on node2\s*None\s*Not measured/);

  const listed = (/** @type {string} */ device, /** @type {number} */ card) => ({
    device,
    card,
    name: "Card",
    kind: "discrete",
    problem: null,
  });
  await page.route("**/api/devices", (route) =>
    route.fulfill({ json: [listed("cuda", 0), listed("vulkan", 0), listed("vulkan:1", 1)] }),
  );
  await page.reload();
  await page.getByRole("link", { name: "New run from these settings" }).click();
  await site.unfold("Hardware");
  await page.locator("option", { hasText: "all: the 2 cards together" }).waitFor({ state: "attached" });
});
