// The form: its presets, its problems, its other settings, configs, and every kind of run.

/** @import { AddressInfo } from "node:net" */
import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { once } from "node:events";
import fs from "node:fs";
import http from "node:http";
import path from "node:path";
import { test } from "node:test";
import { header, plain, png } from "./files.js";
import { PROJECT } from "./served.js";
import { open, openForm } from "./support.js";

test("a preset keeps what was typed, and the demo can be undone and does not linger", async (context) => {
  const { site, page } = await openForm(context);
  await site.unfold("Recipe");
  await site.fill("Rank", "5");
  await site.fill("Sample prompts, one a line", "my own");
  const values = () =>
    Promise.all(["rank", "sample-prompt", "lr", "batch"].map((id) => page.locator(`#${id}`).inputValue()));

  await page.getByLabel("Style").check();
  await site.shows("#preset-note", "stays in “Rank” and “Sample prompts”");
  assert.deepEqual(await values(), ["5", "my own", "0.0001", ""]);
  await site.press("Fill in the demo");
  await site.shows("#forecast", "300 steps");
  await site.fill("Batch", "7");
  await page.reload();
  await site.unfold("Recipe");
  await site.press("Undo");
  await site.press("Redo");
  assert.equal(await page.locator("#batch").inputValue(), "7");
  await site.press("Undo");
  assert.deepEqual(await values(), ["5", "my own", "0.0001", ""]);

  await site.press("Fill in the demo");
  await site.shows("#forecast", "300 steps");
  await site.fill("Model", "model");
  await site.shows("#forecast", "1,100 steps");
  const [rank, prompts, ...rest] = await values();
  assert.deepEqual([rank, prompts.includes("sks"), ...rest], ["16", false, "0.0002", ""]);
  assert.equal(await page.getByLabel("Save in", { exact: true }).inputValue(), "");

  // The terminal's preset is the page's.
  await site.fill("Picture folder", "subject");
  await site.fill("Rank", "3");
  await page.getByLabel("Object").check();
  await site.press("Use the preset’s");
  await site.unfold("As a config");
  await site.shows("#config", "rank = 8");
  site.run(
    "train --model model --data subject --resolution 32 --steps 1 --trigger ohwx --preset object --out own.safetensors",
  );
  const chosen = (/** @type {string | null} */ text) =>
    text?.match(/^(rank|learning_rate|caption|sample_prompts|flip) = .*/gm);
  assert.deepEqual(
    chosen(await page.locator("#config").textContent()),
    chosen(site.text("own.lorakiln.toml")),
  );
});

test("a wrong value is named at its field at once, in the form's words", async (context) => {
  const { site, page } = await openForm(context);
  site.write("one/only.png", plain(9));
  site.write("loras/taken.safetensors", "");
  await site.unfold("Recipe");
  for (const [label, wrong, right, field, words] of [
    ["Rank", "0", "4", "rank", "“Rank” cannot be 0. Give a number from 1 to 1024."],
    ["Steps", "1,000", "2", "steps", "“Steps” cannot be 1,000. Give a whole number in digits alone"],
    ["Caption dropout", "2", "", "caption-dropout", "Caption dropout cannot be 2."],
    [
      "Picture folder",
      "one",
      "subject",
      "held-out",
      "The only picture cannot be held out. Clear “Share held out”",
    ],
    ["Name", "taken", "free", "out-name", "belongs to an earlier run"],
    ["Model", "absent", "model", "model", "does not exist"],
  ]) {
    await site.fill(label, wrong);
    await site.shows(`div:has(> #${field}[aria-invalid]) + [role=alert]`, words);
    assert.doesNotMatch(await page.locator(`#${field}-problem`).innerText(), /--|`/);
    if (wrong === "one") await site.shows("#gallery-summary", "1 picture");
    await site.fill(label, right);
    await page.locator("[aria-invalid]").waitFor({ state: "detached" });
  }

  await site.shows("#forecast", "It fits, and takes about 1 minute");
  await site.fill("Steps", "10000000");
  await site.shows("#forecast", /It fits, and takes about [\d.]+ (hours|days)/);
  await page.context().grantPermissions(["clipboard-read", "clipboard-write"]);
  await site.unfold("As a command");
  await site.press("Copy the command");
  await site.shows("#copied", "Copied");
  assert.match(await page.evaluate(() => navigator.clipboard.readText()), /--steps 10000000/);
});

test("every flag and key has a field, which the search finds and the run heeds", async (context) => {
  const { site, page } = await openForm(context);
  const search = page.getByLabel("Find a setting");
  await search.fill("huber");
  await page.getByLabel("Loss: kind").selectOption("huber");
  await site.fill("Loss: huber c", "0.25");
  assert(await page.getByLabel("Rank", { exact: true }).isHidden());
  await search.fill("--min-snr");
  await site.fill("Min snr", "5");
  await site.unfold("As a config");
  await site.shows("#config", /huber_c = 0\.25.*kind = "huber".*min_snr = 5/s);

  await search.fill("e");
  const { fields } = await (await page.request.get(`${site.url}api/setup`)).json();
  const names = await page.locator("#settings [name]").evaluateAll((all) => all.map(({ id }) => id));
  const missing = fields.filter(
    (/** @type {{ name: string }} */ { name }) => name !== "out" && !names.includes(name),
  );
  assert.deepEqual([fields.length > 200, missing], [true, []]);
  await page.setViewportSize({ width: 360, height: 740 });
  assert(await site.fitsItsWidth());
});

test("another trainer's config is uploaded and loaded, less what cannot be honoured", async (context) => {
  const { site, page } = await open(context);
  site.addDoodle();
  fs.cpSync(site.at("subject"), site.at("img/3_sks"), { recursive: true });
  const settings = {
    pretrained_model_name_or_path: "model",
    train_data_dir: "img",
    output_dir: "out",
    output_name: "theirs",
    resolution: "32",
    network_module: "networks.lora",
    network_dim: 3,
    max_train_steps: 2,
    v_pred_like_loss: 0.5,
  };
  const lines = Object.entries(settings).map(([key, value]) => `${key} = ${JSON.stringify(value)}`);
  site.write("../kohya.toml", lines.join("\r\n"));
  await page.goto(site.url);
  await site.press("Load a config");
  await site.browse(site.at(""));
  await site.choose("Upload files", site.at("../kohya.toml"));
  await site.browse("kohya.toml");
  await site.shows("dialog.question", "v_pred_like_loss");
  await site.press("Load the rest");
  await site.shows("#filled", "the settings of kohya.toml");
  await site.shows(".tile", "3 times an epoch");
  await site.press("Start training");
  await site.shows("#run-state", "Finished");

  site.run("train kohya.toml --ignore v_pred_like_loss --out own.safetensors");
  const [served, own] = ["out/theirs", "own"].map((name) =>
    header(fs.readFileSync(site.at(`${name}.safetensors`))),
  );
  assert.equal(served.__metadata__.sshs_model_hash, own.__metadata__.sshs_model_hash);
});

test("a field overrules a loaded value that it could not show", async (context) => {
  const { site, page } = await open(context);
  site.write(
    "own.toml",
    'out = "n.safetensors"\nsample_prompts = ["two\\nlines"]\npictures.resolution = [64, 64]',
  );
  await page.goto(site.url);
  await site.press("Load a config");
  await site.browse(site.at(""), "own.toml");
  await site.unfold("As a config");
  await site.shows("#config", /served.n\.safetensors.*two\nlines/s);
  await site.fill("Sample prompts, one a line", "typed");
  await site.fill("Resolution", "32");
  await site.shows("#config", /resolution = 32\nsample_prompts = \["typed"\]/);
  assert.doesNotMatch(await page.locator("#config").innerText(), /\[64, 64\]/);
});

test("each kind of run is set up and finishes", async (context) => {
  const { site, page } = await openForm(context);
  for (const name of ["more/a", "close/b", "class/c"]) site.write(`${name}.png`, plain(name.length * 20));
  for (const name of fs.readdirSync(site.at("subject")).filter((name) => name.endsWith(".png"))) {
    site.write(
      `maps/${name}`,
      png(128, 128, (x, y) => [4 + (y >> 4), x]),
    );
  }
  /** @type {[string, () => Promise<unknown>, RegExp][]} */
  const kinds = [
    [
      "Several folders",
      async () => {
        await site.fill("More picture folders, one a line", "more");
        await site.fill("Folders with settings of their own, one a line", 'folder = "close", repeats = 3');
        await site.unfold("Regularization and DreamBooth");
        await site.fill("Regularization folder", "class");
        await site.unfold("Recipe");
        await page.getByLabel("Kind", { exact: true }).selectOption("LoKr");
        await site.fill("Batch", "16");
        await site.fill("Steps", "");
        await site.fill("Or epochs", "1");
        await site.fill("Repeats", "2");
      },
      /epochs = 1.*kind = "lokr".*more".*regularization = true.*close".*repeats = 3/s,
    ],
    [
      "Regularization and DreamBooth",
      async () => {
        await site.fill("Class prompts, one a line", "a face");
        await site.fill("Class pictures", "1");
      },
      /class_prompts = \["a face"\]/,
    ],
    ["Full fine-tune and depth", () => site.fill("Depth maps", "maps"), /depth = ".*maps"/],
    [
      "Full fine-tune and depth",
      () => page.getByLabel("Train the whole model").check(),
      /full = true\nlearning_rate = 0.00001/,
    ],
  ];
  for (const [place, [section, fill, config]] of kinds.entries()) {
    if (place > 0) {
      await page.evaluate(() => sessionStorage.clear());
      await site.setUp();
    }
    await site.fill("Name", `run${place}`);
    await site.unfold(section);
    await fill();
    await site.press("Start training");
    await site.shows("#run-state", "Finished");
    assert.match((await page.locator("#run-config").textContent()) ?? "", config);
  }
  const { name, bytes } = await site.download(page.getByRole("link", { name: "Download model, step 2" }));
  assert(
    name === "run3.zip" &&
      bytes.includes(fs.readFileSync(site.at("loras/run3/unet/diffusion_pytorch_model.safetensors"))),
  );
});

test("a model is downloaded by its id, with progress, and the forecast follows", async (context) => {
  const model = path.join(PROJECT, "examples/doodle/model");
  let release = () => {};
  const released = new Promise((resolve) => {
    release = () => resolve(null);
  });
  const hub = http.createServer(async ({ method, url = "" }, response) => {
    const file = path.join(model, url.replace(/^\/owner\/doodle\/resolve\/\w+\//, ""));
    if (!fs.existsSync(file)) return response.writeHead(404).end();
    const bytes = fs.readFileSync(file);
    const etag = `"${createHash("sha256").update(bytes).digest("hex")}"`;
    response.writeHead(200, { "X-Repo-Commit": "1".repeat(40), ETag: etag, "Content-Length": bytes.length });
    response.write(bytes.subarray(0, 4 << 20));
    if (method === "GET" && bytes.length > 4 << 20) await released;
    response.end(bytes.subarray(4 << 20));
  });
  await once(hub.listen(0, "127.0.0.1"), "listening");
  context.after(() => hub.close());
  const { port } = /** @type {AddressInfo} */ (hub.address());
  const variables = { HF_ENDPOINT: `http://127.0.0.1:${port}`, HF_HUB_OFFLINE: "0", NO_PROXY: "127.0.0.1" };
  const { site, page } = await open(context, { variables });
  site.write("few/a.png", plain(1));
  site.write("few/b.png", plain(2));

  await page.goto(site.url);
  await site.fill("Model", "owner/doodle");
  await site.fill("Picture folder", "few");
  await site.press("Download it now");
  await site.shows("#forecast-task", /\d MiB of 8 MiB/);
  release();
  await site.shows("#forecast", "steps on cpu");
  await site.shows("#gallery-summary", "at 128 px.");
});
