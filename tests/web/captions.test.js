// Writing, changing and checking captions, and what keeps an edit from being lost.

import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { test } from "node:test";
import { plain } from "./files.js";
import { PROJECT } from "./served.js";
import { openForm } from "./support.js";

test("a model writes the missing captions, and the check marks a tile, as a cut caption does", async (context) => {
  const { site, page } = await openForm(context);
  fs.cpSync(path.join(PROJECT, "tests/fixtures/vision/smolvlm"), site.at("smolvlm"), { recursive: true });
  site.addScorer();
  fs.rmSync(site.at("subject/04.txt"));
  site.write("subject/05.txt", "word ".repeat(90));
  await site.shows(".tile:has-text('05.png')", /Cut after 75 of its \d+ tokens/);

  await site.press("Write captions");
  await page.getByLabel("What to write").selectOption("person");
  await site.fill("Captioning model", "smolvlm");
  await site.press("Write them");
  await site.shows("#caption-task", "1 caption written. 11 pictures had one already");
  await page.locator(".tile:has-text('No caption of its own')").waitFor({ state: "detached" });
  assert.equal(await page.getByLabel("Caption of 04.png").inputValue(), site.text("subject/04.txt"));

  fs.copyFileSync(site.at("subject/00.png"), site.at("subject/again.png"));
  await site.press("Check the pictures");
  await site.shows("#vet-task", "The check has a finding");
  await site.shows(".tile:has-text('again.png')", /Near-duplicate of/);
});

test("all captions are changed at once, with counts of their tags, and each change is undone", async (context) => {
  const { site, page } = await openForm(context);
  const captions = ["a cat, 1,000 hats, red", "red,a cat\nsecond line", "a $ dog, reddish"];
  captions.forEach((caption, place) => {
    site.write(`few/${place}.png`, plain(place));
    site.write(`few/${place}.txt`, caption);
  });
  const now = () => captions.map((_, place) => site.text(`few/${place}.txt`));
  await site.fill("Picture folder", "few");
  await site.unfold("Change all captions");
  await site.shows("#tags", "a cat 2red 21,000 hats 1");

  await site.fill("Find", "cat");
  await site.shows("#found", "It is in 2 captions");
  await site.fill("Replace with", "$& owl");
  await site.press("Replace in all");
  await site.shows("#tags", "a $& owl 2");
  await site.press("red 2");
  await site.press("Remove from all");
  await site.shows("#undo", "removing “red”");
  await site.fill("Tag", "reddish");
  await site.press("Add to all");
  await site.shows("#tags", "reddish 3");
  assert.deepEqual(now(), [
    "a $& owl, 1,000 hats, reddish",
    "a $& owl, reddish\nsecond line",
    "a $ dog, reddish",
  ]);

  await page.reload();
  await site.shows("#gallery-summary", "3 pictures");
  await site.unfold("Change all captions");
  for (const change of ["adding “reddish”", "removing “red”", "replacing “cat”"])
    await site.press(`Undo ${change}`);
  await site.shows("#tags", "a cat 2");
  assert.deepEqual(now(), captions);

  await site.fill("Tag", "new");
  await site.press("Add to all");
  await site.shows("#tags", "new 3");
  site.write("few/0.txt", "");
  await site.press("Undo adding “new”");
  await site.shows("#bulk-status", "0.txt has been changed meanwhile");
  assert.deepEqual(now(), ["", ...captions.slice(1)]);
});

test("a caption that changes outside is shown, and is not overwritten unasked", async (context) => {
  const { site, page } = await openForm(context);
  const editor = page.getByLabel("Caption of 01.png");
  await editor.focus();
  site.write("subject/01.txt", "from outside");
  await site.shows(".tile q", "from outside");
  assert.equal(await editor.inputValue(), "from outside");

  for (const [answer, kept] of [
    ["Take the file’s", "theirs"],
    ["Keep mine", "mine"],
  ]) {
    await editor.fill("mine");
    site.write("subject/01.txt", kept === "mine" ? "theirs again" : "theirs");
    await editor.press("Enter");
    await site.shows(".tile .problem", /It now says “theirs/);
    assert.match(site.text("subject/01.txt"), /theirs/);
    await site.press(answer);
    await site.shows(".tile q", `ohwx, ${kept}`);
    assert.deepEqual([await editor.inputValue(), site.text("subject/01.txt")], [kept, kept]);
  }
});

test("a saved caption holds, or its tile says why not", async (context) => {
  const { site, page } = await openForm(context);
  for (const [name, grey] of Object.entries({
    "a.jpg": 1,
    "a.png": 2,
    "b.jpg": 3,
    "b.png": 4,
    "2_dog/c.png": 5,
  })) {
    site.write(`few/${name}`, plain(grey));
  }
  site.write("few/b.txt", "of both");
  await site.fill("Picture folder", "few");
  for (const name of ["a.jpg", "a.png", "b.png"]) {
    await site.fill(`Caption of ${name}`, `only ${name}`);
    await site.shows(`.tile:has(.name:text-is('${name}')) .saved`, "Saved");
  }
  const captions = site.run("data few").flatMap((row) => row.caption ?? []);
  assert.deepEqual(captions, ["dog", "only a.jpg", "only a.png", "of both", "only b.png"]);

  await site.fill("Caption of 2_dog/c.png", "");
  await site.shows(".tile .problem", "it takes this one from its folder’s name");
  assert.equal(await page.getByLabel("Caption of 2_dog/c.png").inputValue(), "dog");
  assert.equal(await page.locator(".tile:has(.problem) .saved").textContent(), "");
});

test("a caption that cannot be saved outlasts its tile and the page, and does not block a run", async (context) => {
  const { site, page } = await openForm(context);
  await page.getByLabel("Caption of 02.png").fill("many careful words");
  fs.renameSync(site.at("subject/02.png"), site.at("02.png"));
  await page.keyboard.press("Enter");
  await site.shows("#unsaved", "many careful words");
  await page.reload();
  await site.press("Start training");
  await site.press("Start anyway");
  await site.shows("#run-state", "Finished");

  await page.getByRole("link", { name: "New run", exact: true }).click();
  await site.shows("#unsaved", "many careful words");
  fs.renameSync(site.at("02.png"), site.at("subject/02.png"));
  await site.shows(".tile:has-text('02.png')", "Try again");
  await site.press("Try again");
  await site.shows(".saved", "Saved");
  assert.equal(site.text("subject/02.txt"), "many careful words");
});
