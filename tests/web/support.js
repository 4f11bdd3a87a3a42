// A served folder with a tab of Chromium open on it, and what tests do there.

/** @import { TestContext } from "node:test" */
/** @import { Locator, Page } from "playwright-core" */
import assert from "node:assert/strict";
import fs from "node:fs";
import { chromium } from "playwright-core";
import { Served } from "./served.js";

/** @typedef {{ flags?: string[], variables?: Record<string, string> }} Options */

/**
 * A site that is closed when the test ends.
 * @param {TestContext} context
 * @param {Options} [options]
 */
export async function open(context, options) {
  const site = await Site.open(options);
  context.after(() => site.close());
  return { site, page: site.page };
}

/**
 * The same with Doodle, and with the form filled in for a short run of it.
 * @param {TestContext} context
 */
export async function openForm(context) {
  const { site, page } = await open(context);
  site.addDoodle();
  await site.setUp();
  return { site, page };
}

/** A served folder, and a tab that is open on it. */
export class Site extends Served {
  /** @param {Options} [options] `flags` and `variables` are for `lorakiln serve`. */
  static async open({ flags = [], variables = {} } = {}) {
    const executablePath = process.env.LORAKILN_BROWSER;
    assert(executablePath, "set LORAKILN_BROWSER to what scripts/browser prints");
    const browser = await chromium.launch({ executablePath });
    const site = new Site(await browser.newPage({ viewport: { width: 1366, height: 800 } }));
    Object.assign(site.variables, variables);
    await site.start(flags);
    return site;
  }

  /** @param {Page} page */
  constructor(page) {
    super();
    this.page = page;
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
        /^(data:|blob:|http:\/\/127\.0\.0\.1:|file:)/.test(request.url()) || this.faults.push(request.url()),
    );
  }

  async close() {
    await this.page.context().browser()?.close();
    await super.close();
    assert.deepEqual(this.faults, []);
  }

  /** @param {string} name */
  async openRun(name) {
    if (!this.page.url().startsWith("http")) await this.page.goto(this.url);
    await this.page.locator(`#runs a:has(span:text-is('${name}'))`).click();
    await this.page.locator(`#run-name:text-is('${name}')`).waitFor();
  }

  /** Fills in a short run of Doodle, with no samples. */
  async setUp() {
    await this.page.goto(this.url);
    await this.fill("Model", "model");
    await this.fill("Picture folder", "subject");
    await this.fill("Resolution", "32");
    await this.fill("Steps", "2");
    await this.fill("Sample prompts, one a line", "");
    await this.shows("#forecast", "2 steps on cpu");
  }

  /** @param {string} summary */
  unfold(summary) {
    return this.page.locator(`summary:text-is('${summary}')`).click();
  }

  /** @param {string[]} names The entries to press in the picker, one after another. */
  async browse(...names) {
    for (const name of names)
      await this.page.locator(`#picker-list button:has(span:text-is('${name}'))`).click();
  }

  /**
   * Presses something that downloads a file, and returns that.
   * @param {Locator} control
   */
  async download(control) {
    const [download] = await Promise.all([this.page.waitForEvent("download"), control.click()]);
    return { name: download.suggestedFilename(), bytes: fs.readFileSync(await download.path()) };
  }

  /**
   * Presses a button that asks for files, and gives it these.
   * @param {string} name
   * @param {string | string[]} files
   */
  async choose(name, files) {
    const [chooser] = await Promise.all([this.page.waitForEvent("filechooser"), this.press(name)]);
    await chooser.setFiles(files);
  }

  fitsItsWidth() {
    return this.page.evaluate(() => document.documentElement.scrollWidth <= innerWidth);
  }

  /**
   * The size and the colours of the first picture that `selector` finds, once it has loaded.
   * @param {string} selector
   */
  async pixels(selector) {
    const image = this.page.locator(selector).first();
    await image.scrollIntoViewIfNeeded();
    return await image.evaluate(async (image) => {
      if (!(image instanceof HTMLImageElement)) throw new Error("not a picture");
      await image.decode();
      const { naturalWidth: width, naturalHeight: height } = image;
      const context = new OffscreenCanvas(width, height).getContext("2d");
      if (!context) throw new Error("the browser has no canvas");
      context.drawImage(image, 0, 0);
      return { width, height, colours: [...context.getImageData(0, 0, width, height).data] };
    });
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
