// A server in a folder of its own, and inputs for it.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

export const PROJECT = fileURLToPath(new URL("../..", import.meta.url));
export const BINARY = path.resolve(PROJECT, process.env.CARGO_TARGET_DIR ?? "target", "release/lorakiln");

export class Served {
  constructor() {
    this.home = fs.realpathSync.native(fs.mkdtempSync(path.join(os.tmpdir(), "lorakiln-web-")));
    fs.mkdirSync(this.at(""));
    this.url = "";
    // Two threads keep a run long enough to be stopped on any processor.
    this.variables = {
      ...process.env,
      LORAKILN_CACHE: path.join(this.home, "cache"),
      HF_HUB_CACHE: path.join(this.home, "hub"),
      HF_HUB_OFFLINE: "1",
      RAYON_NUM_THREADS: "2",
    };
  }

  /** @param {string} inner */
  at(inner) {
    return path.join(this.home, "served", inner);
  }

  /**
   * A server that is started again has its earlier port.
   * @param {string[]} [flags]
   */
  async start(flags = []) {
    const port = this.url ? new URL(this.url).port : "0";
    const words = ["serve", "--port", port, "--device", "cpu", "--json", "--no-open", ...flags];
    this.server = spawn(BINARY, words, {
      cwd: this.at(""),
      env: this.variables,
      stdio: ["ignore", "pipe", "ignore"],
    });
    await once(this.server, "spawn");
    for await (const line of createInterface(this.server.stdout)) {
      this.url = JSON.parse(line).url;
      return;
    }
    assert.fail("the server did not start");
  }

  async stop() {
    if (this.server?.exitCode === null && this.server.kill()) await once(this.server, "exit");
  }

  async close() {
    await this.stop();
    fs.rmSync(this.home, { recursive: true, force: true, maxRetries: 10 });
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

  /** @param {string} inner */
  text(inner) {
    return fs.readFileSync(this.at(inner), "utf8").trim();
  }

  /**
   * @param {string} inner
   * @param {string | Buffer} contents
   */
  write(inner, contents) {
    fs.mkdirSync(path.dirname(this.at(inner)), { recursive: true });
    fs.writeFileSync(this.at(inner), contents);
  }

  /**
   * Runs `lorakiln` in the served folder, and returns the objects that it prints.
   * @param {string} words A plus stands for a space within one.
   * @param {Record<string, string>} [variables]
   */
  run(words, variables) {
    const all = [...words.split(" ").map((word) => word.replaceAll("+", " ")), "--device", "cpu", "--json"];
    const options = { cwd: this.at(""), env: { ...this.variables, ...variables } };
    const lines = execFileSync(BINARY, all, { ...options, encoding: "utf8", stdio: "pipe" })
      .trim()
      .split("\n");
    return lines.map((line) => JSON.parse(line));
  }

  /**
   * Trains Doodle briefly from the terminal.
   * @param {string} name
   * @param {string} words
   * @param {Record<string, string>} [variables]
   */
  train(name, words, variables) {
    this.run(
      `train --model model --data subject --resolution 32 --lr 0.01 --out ${name}.safetensors ${words}`,
      variables,
    );
  }
}

/** @param {number} step */
export function stepEvent(step) {
  const loss = (0.05 + 0.2 / (1 + step / 9000)) * (1 + 0.8 * Math.sin(step * step));
  return { event: "step", step, loss, learning_rate: 0.0001, seconds: 0.5 };
}
