// A server in a folder of its own, a browser, and large inputs for both.

/** @import { Page } from "playwright-core" */
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import { chromium } from "playwright-core";

export const PROJECT = fileURLToPath(new URL("../..", import.meta.url));
export const BINARY = path.resolve(PROJECT, process.env.CARGO_TARGET_DIR ?? "target", "release/lorakiln");

/** A served folder, and a tab that is open on it. */
export class Site {
  /** @param {string[]} [flags] For `lorakiln serve`. */
  static async open(flags = []) {
    const executablePath = process.env.LORAKILN_BROWSER;
    assert(executablePath, "set LORAKILN_BROWSER to what scripts/browser prints");
    const browser = await chromium.launch({ executablePath });
    const site = new Site(await browser.newPage({ viewport: { width: 1366, height: 800 } }));
    await site.start(flags);
    return site;
  }

  /** @param {Page} page */
  constructor(page) {
    this.page = page;
    this.home = fs.realpathSync.native(fs.mkdtempSync(path.join(os.tmpdir(), "lorakiln-web-")));
    fs.mkdirSync(this.at(""));
    this.url = "";
    /** What the page threw, what its policy blocked, and what it asked of other hosts. @type {string[]} */
    this.faults = [];
    page.setDefaultTimeout(120_000);
    page.on("pageerror", (error) => this.faults.push(String(error)));
    page.on(
      "console",
      (line) => /Security Policy|Trusted/.test(line.text()) && this.faults.push(line.text()),
    );
    page.on(
      "request",
      (request) =>
        /^(data:|http:\/\/127\.0\.0\.1:|file:)/.test(request.url()) || this.faults.push(request.url()),
    );
  }

  /** @param {string} inner */
  at(inner) {
    return path.join(this.home, "served", inner);
  }

  /** @param {string[]} flags */
  async start(flags) {
    // Two threads keep a run long enough to be stopped on any processor.
    const caches = {
      LORAKILN_CACHE: path.join(this.home, "cache"),
      HF_HUB_CACHE: path.join(this.home, "hub"),
    };
    const env = { ...process.env, ...caches, RAYON_NUM_THREADS: "2" };
    const words = ["serve", "--port", "0", "--device", "cpu", "--json", "--no-open", ...flags];
    this.server = spawn(BINARY, words, { cwd: this.at(""), env, stdio: ["ignore", "pipe", "ignore"] });
    await once(this.server, "spawn");
    for await (const line of createInterface(this.server.stdout)) {
      this.url = JSON.parse(line).url;
      return;
    }
    assert.fail("the server did not start");
  }

  async close() {
    await this.page.context().browser()?.close();
    if (this.server?.exitCode === null && this.server.kill()) await once(this.server, "exit");
    fs.rmSync(this.home, { recursive: true, force: true, maxRetries: 10 });
    assert.deepEqual(this.faults, []);
  }

  /** Copies Doodle to `model`, and its subject to `subject`. */
  addDoodle() {
    for (const folder of ["model", "subject"]) {
      fs.cpSync(path.join(PROJECT, "examples/doodle", folder), this.at(folder), { recursive: true });
    }
  }

  /** Puts a tiny DINOv2 where the published one would be downloaded to. */
  addScorer() {
    const repository = path.join(this.home, "hub/models--facebook--dinov2-small");
    const commit = "0".repeat(40);
    const snapshot = path.join(repository, "snapshots", commit);
    fs.cpSync(path.join(PROJECT, "tests/fixtures/vision/dinov2"), snapshot, { recursive: true });
    fs.mkdirSync(path.join(repository, "refs"));
    fs.writeFileSync(path.join(repository, "refs/main"), commit);
  }

  /**
   * Fills the folder `many` with pictures that all differ, and their captions.
   * @param {number} count
   * @param {Buffer} [picture]
   */
  addPictures(count, picture = fs.readFileSync(path.join(PROJECT, "examples/doodle/subject/00.png"))) {
    fs.mkdirSync(this.at("many"));
    for (let place = 0; place < count; place++) {
      const name = this.at(`many/${String(place).padStart(5, "0")}`);
      fs.writeFileSync(`${name}.png`, Buffer.concat([picture, Buffer.alloc(place)]));
      fs.writeFileSync(`${name}.txt`, `a sks, number ${place}`);
    }
  }

  /**
   * Writes the journal of a long run, `long`, with the fixture's start.
   * @param {number} steps
   */
  addLongRun(steps) {
    const fixture = fs.readFileSync(path.join(PROJECT, "tests/fixtures/version-1/sks.journal"), "utf8");
    const marks = fixture
      .trim()
      .split("\n")
      .map((line) => JSON.parse(line));
    const lines = [
      marks.find(({ event }) => event === "began"),
      { ...marks.find(({ event }) => event === "plan"), steps },
    ];
    for (let step = 1; step <= steps; step++) lines.push(stepEvent(step));
    fs.writeFileSync(this.at("long.journal"), lines.map((line) => `${JSON.stringify(line)}\n`).join(""));
  }

  async restart() {
    if (this.server?.kill()) await once(this.server, "exit");
    await this.start([]);
  }

  /**
   * @param {string} label
   * @param {string} text
   */
  async fill(label, text) {
    const field = this.page.getByRole("textbox", { name: label, exact: true });
    await field.fill(text);
    await field.blur();
  }

  /** @param {string} name */
  press(name) {
    return this.page.getByRole("button", { name, exact: true }).click();
  }

  /**
   * Waits for the text of an element.
   * @param {string} selector
   * @param {string | RegExp} text
   */
  shows(selector, text) {
    return this.page.locator(selector, { hasText: text }).first().waitFor();
  }
}

/** @param {number} step */
export function stepEvent(step) {
  const loss = (0.05 + 0.2 / (1 + step / 9000)) * (1 + 0.8 * Math.sin(step * step));
  return { event: "step", step, loss, learning_rate: 0.0001, seconds: 0.5 };
}
