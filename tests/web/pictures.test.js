// Bringing pictures in, leaving them out and cropping them.

import assert from "node:assert/strict";
import fs from "node:fs";
import { test } from "node:test";
import { plain, png, zip } from "./files.js";
import { open, openForm } from "./support.js";

test("pictures come by button, as a folder, in a zip and by dropping, and replace nothing", async (context) => {
  const { site, page } = await open(context);
  const mine = (/** @type {string} */ name) => site.at(`../mine/${name}`);
  const files = {
    "me/img10.png": plain(10),
    "me/img2.png": plain(2),
    "me/img2.txt": "the second",
    "me/film.mp4": "no picture",
    "other/img2.png": plain(22),
    "other/img2.txt": "another second",
    "dropped/inner/d.png": plain(4),
    "more.zip": zip({ "more/z.png": plain(3), "more/z.txt": "zipped", "../out.png": plain(5) }),
    "torn.zip": "PK",
  };
  for (const [name, contents] of Object.entries(files)) site.write(`../mine/${name}`, contents);
  await page.goto(site.url);

  await site.choose("Add a folder", mine("me"));
  await site.shows("#upload-status", /Added 3 files.*film\.mp4 was not added, as it is no picture/);
  await site.shows("#gallery-summary", "2 pictures");
  assert.equal(await page.getByLabel("Picture folder", { exact: true }).inputValue(), site.at("me"));
  assert.deepEqual(await page.locator(".tile .name").allTextContents(), ["img2.png", "img10.png"]);

  await site.choose("Add a folder", mine("me"));
  await site.shows("#upload-status", "Added 0 files. 3 files had been added before");

  await site.choose("Add pictures or a zip", ["other/img2.txt", "other/img2.png", "me/img10.png"].map(mine));
  await site.shows("#upload-status", /1 file had been added before.*img2\.png is stored as img2-2\.png/);
  assert.deepEqual(
    ["me/img2.txt", "me/img2-2.txt"].map((name) => site.text(name)),
    ["the second", "another second"],
  );
  assert.deepEqual(fs.readFileSync(site.at("me/img2.png")), plain(2));

  await site.choose("Add pictures or a zip", ["torn.zip", "more.zip"].map(mine));
  await site.shows("#upload-status", /torn\.zip is damaged.*leads out of its zip file/);
  await site.shows(".tile q", "ohwx, zipped");

  // The upload is held up, so that its progress can be seen.
  await page.route("**/api/upload*", (route) =>
    site.shows("#upload-status", "Sending file 1 of 1").then(() => route.fallback()),
  );
  const input = await page.context().newCDPSession(page);
  const data = { items: [], files: [mine("dropped")], dragOperationsMask: 1 };
  for (const type of /** @type {const} */ (["dragEnter", "dragOver", "drop"])) {
    await input.send("Input.dispatchDragEvent", { type, x: 600, y: 300, data });
  }
  await site.shows(".tile .name", "dropped/inner/d.png");
  assert.deepEqual(fs.readdirSync(site.at("")), ["me"]);
  assert(!fs.readdirSync(site.at("me")).some((name) => name.startsWith(".")));

  await site.press("Browse: Picture folder");
  await site.shows("#picker-count", "4 pictures here, and 1 in subfolders");
});

test("an added caption stays with its own picture, from a zip file too", async (context) => {
  const { site, page } = await open(context);
  const choices = { lorakiln_pictures_version: 1, pictures: { "a.png": { left_out: true } } };
  const files = {
    "a.png": plain(1),
    "a.png.txt": "new a",
    "b.jpg": plain(2),
    "b.txt": "new b",
    ".lorakiln-pictures.json": JSON.stringify(choices),
  };
  for (const [name, contents] of Object.entries(files)) site.write(`../mine/${name}`, contents);
  site.write("../mine.zip", zip(files));
  await page.goto(site.url);
  for (const [folder, chosen] of Object.entries({
    one: Object.keys(files).map((name) => `mine/${name}`),
    two: ["mine.zip"],
  })) {
    for (const name of ["a", "b"]) site.write(`${folder}/${name}.png`, plain(9));
    site.write(`${folder}/a.txt`, "old a");
    await site.fill("Picture folder", folder);
    await site.shows("#gallery-summary", "2 pictures");
    await site.choose(
      "Add pictures or a zip",
      chosen.map((name) => site.at(`../${name}`)),
    );
    await site.shows("#gallery-summary", "4 pictures");
    if (folder === "two") await page.getByText("5 files renamed or not added").click();
    await site.shows("#upload-status", "names pictures that had to take other names");
    const captions = Object.fromEntries(
      site.run(`data ${folder}`).map(({ file, caption }) => [file, caption]),
    );
    assert.deepEqual(captions, { "a.png": "old a", "a-2.png": "new a", "b.png": "", "b-2.jpg": "new b" });
  }

  site.write("z.zip", zip({ "a.png": plain(1), "b.png": plain(2) }));
  await site.fill("Picture folder", "z.zip");
  await site.shows(".tile", "It is in a zip file");
  assert.equal(await page.locator(".tile button").count(), 0);
  await site.choose("Add pictures or a zip", site.at("../mine/a.png"));
  await site.shows("#upload-status", "is a file, so nothing can be added to it");
});

test("a picture is left out and taken back, and its crop is moved, for the terminal too", async (context) => {
  const { site, page } = await openForm(context);
  site.write(
    "subject/wide.png",
    png(640, 32, (x) => (x < 200 ? [255, 0, 0] : [0, 0, 255])),
  );
  await site.shows("#gallery-summary", "13 pictures");
  const files = () => fs.readdirSync(site.at("subject")).filter((name) => !name.startsWith("."));
  const before = files();
  const skipped = () => site.run("data subject").flatMap((row) => (row.skipped ? [row.file] : []));

  await site.press("Leave out 03.png");
  await site.shows("#left-out", "1 picture left out");
  await site.shows("#gallery-summary", "12 pictures");
  assert.deepEqual([skipped(), files()], [["03.png"], before]);
  await site.press("Take back 03.png");
  await site.shows("#gallery-summary", "13 pictures");
  assert.deepEqual([skipped(), fs.readdirSync(site.at("subject"))], [[], before]);

  const isRed = async (/** @type {string} */ image) => (await site.pixels(image)).colours[0] > 200;
  await page.getByLabel("Caption of wide.png").scrollIntoViewIfNeeded();
  assert(!(await isRed(".tile img[src*='wide']")));
  await site.press("Move the crop of wide.png");
  await page.locator(".cropper").hover();
  await page.mouse.down();
  await page.mouse.move(0, 400);
  await page.mouse.up();
  assert.equal(await page.getByLabel("From left to right").inputValue(), "0");
  await site.press("Use this crop");
  await site.shows(".tile", "Crop moved");
  assert(await isRed(".tile img[src*='crop=0']"));

  site.run("data subject --resolution 32 --export seen");
  await site.fill("Picture folder", "seen");
  await page.getByLabel("Caption of wide.png.png").scrollIntoViewIfNeeded();
  assert(await isRed(".tile img[src*='wide.png.png']"));
});

test("the gallery follows its folder, and no run's outputs count as pictures", async (context) => {
  const { site, page } = await openForm(context);
  await site.shows("#gallery-summary", /^12 pictures.*1 held out: not trained on/);
  await page.getByLabel("Caption of 05.png").fill("half typed");
  for (const name of ["0", "1"]) site.write(`subject/0${name}-new.png`, plain(Number(name)));
  await site.shows("#gallery-summary", "14 pictures");
  fs.rmSync(site.at("subject/00.png"));
  await site.shows("#gallery-summary", "13 pictures");
  await page.keyboard.type(", and on");
  assert.equal(await page.getByLabel("Caption of 05.png").inputValue(), "half typed, and on");

  await site.fill("Sample prompts, one a line", "a sks");
  await site.fill("Save in", "subject");
  await site.press("Start training");
  await site.shows("#run-state", "Finished");
  await page.getByRole("link", { name: "New run", exact: true }).click();
  await site.fill("Name", "second");
  await site.shows("#forecast", "2 steps");
  await site.shows("#gallery-summary", "13 pictures");
  assert(fs.existsSync(site.at("subject/subject-samples/step00000002-1.png")));
});

test("the page recovers when the server is back", async (context) => {
  const { site, page } = await openForm(context);
  site.addPictures(60);
  await site.fill("Picture folder", "many");
  await site.shows("#page-range", "of 60");
  await site.stop();
  await site.press("Next page");
  await site.fill("Caption of 00050.png", "typed meanwhile");
  await site.fill("Steps", "3");
  await site.shows("#forecast-problem", "The server does not answer");
  await site.shows("#connection", "The server does not answer");

  await site.start();
  await site.shows("#forecast", "3 steps");
  await site.shows(".tile q", "typed meanwhile");
  await page.locator(".tile img[src*='00050']:visible").waitFor();
  assert.equal((await site.pixels(".tile img[src*='00050']")).width, 32);
  await page.getByText("does not answer").first().waitFor({ state: "detached" });
});
