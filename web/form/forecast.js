// What the form's run would take, and the command and the config that are the same run.

/** @import { Form, Preview, Problem } from "../types.js" */
/** @import { Tasks } from "../tasks.js" */
import { Failure, inTurn, problemOf, send } from "../api.js";
import { action, button, h, notes, part, render, say } from "../dom.js";
import { meters, placement } from "../memory.js";
import { count, roughly } from "../words.js";

/**
 * @typedef {object} Owner
 * @property {() => Form} read
 * @property {(text: string) => string} reword
 * @property {() => unknown} onTaskEnded It is called when a model has come, or its device has been measured.
 * @property {(faults: [string | null, Problem][]) => void} showFaults Each has the flag that it is about.
 */

export class ForecastPanel {
  /**
   * @param {Owner} owner
   * @param {Tasks} tasks
   * @param {AbortSignal} signal
   */
  constructor(owner, tasks, signal) {
    this.owner = owner;
    this.tasks = tasks;
    this.signal = signal;
    this.refresh = inTurn(() => this.fetch());
    /** @type {Preview | null} */
    this.preview = null;
    this.hasMeasuredCpu = false;
    /** The tasks whose ends the forecast has taken into account. */
    this.ended = "";
    tasks.listen(() => this.showTasks());
    part("copy").addEventListener("click", copy);
  }

  async fetch() {
    if (this.signal.aborted) return;
    const form = this.owner.read();
    const panel = part("forecast");
    panel.setAttribute("aria-busy", "true");
    /** @type {Preview} */
    const preview = await send("plan", form).catch((error) => {
      const field = error instanceof Failure ? error.field : null;
      return {
        command: "",
        config: "",
        forecast: null,
        error: problemOf(error),
        field,
        name_error: null,
        notices: [],
      };
    });
    if (this.signal.aborted) return;
    panel.removeAttribute("aria-busy");
    this.preview = preview;
    const { command, config, forecast, error, field, name_error, notices } = preview;
    // What is still to be chosen is no fault yet.
    const isLacking = error !== null && /^no (model is|pictures are) named/.test(error.message);
    /** @type {[string | null, Problem][]} */
    const faults = error && !isLacking ? [[field, error]] : [];
    this.owner.showFaults(name_error ? [...faults, ["out", name_error]] : faults);

    // The gallery tells of the pictures.
    const remarks = notices.filter((notice) => !/^(leaving out|\d+ )/.test(notice)).map(this.owner.reword);
    render(panel, [forecast, remarks, isLacking], () => [
      isLacking &&
        h("p", { class: "hint" }, "Choose a model and pictures to see what memory the run will take."),
      forecast &&
        h(
          "p",
          { class: "verdict" },
          forecast.seconds === null ? "It fits." : `It fits, and takes about ${roughly(forecast.seconds)}.`,
        ),
      ...(forecast ? [...meters(forecast), ...placement(forecast)] : []),
      notes(count(remarks.length, "note"), remarks),
    ]);
    // A line may break between words, and not at a flag's dashes.
    render(part("command"), command, () => {
      say(part("copied"), "");
      return command.split(/( )/).map((word) => (word === " " ? word : h("span", { class: "word" }, word)));
    });
    say(part("config"), config);
    this.showTasks();
    // That takes a second or two, where a GPU has all its kernels to compile.
    const isOnlyCpu = forecast?.device === "cpu" && (forecast.replicas ?? []).length < 2;
    if (isOnlyCpu && forecast.seconds === null && !this.hasMeasuredCpu) {
      this.hasMeasuredCpu = true;
      this.measure().catch(() => {});
    }
  }

  async measure() {
    const { device = "", precision = "", engine = "", replicas = [] } = this.preview?.forecast ?? {};
    // Each of several devices may have a precision of its own.
    const several = {
      device: replicas.map((replica) => replica.device).join(),
      precision: this.owner.read().precision ?? "",
      engine,
    };
    await this.tasks.start("tasks", {
      kind: "measure",
      form: replicas.length > 1 ? several : { device, precision, engine },
    });
  }

  /** Offers what the forecast still lacks, which is the model or the device's speed. */
  showTasks() {
    const own = this.tasks.all.filter(({ kind }) => kind === "download" || kind === "measure");
    const ended = String(own.filter((task) => !task.is_running).map((task) => task.number));
    if (ended !== this.ended) this.owner.onTaskEnded();
    this.ended = ended;

    const { forecast, error } = this.preview ?? {};
    const form = this.owner.read();
    const isRemote = this.preview !== null && !forecast && !error;
    const isUnmeasured = forecast?.seconds === null;
    const running = own.find((task) => task.is_running);
    const failed = own.find(
      ({ kind, subject, error }) =>
        error && (kind === "measure" ? isUnmeasured : isRemote && subject === form.model),
    );
    this.tasks.show(part("forecast-task"), running ?? failed, () => []);
    render(part("forecast-offer"), [isRemote, isUnmeasured, !running], () => {
      if (running) return [];
      const problems = part("forecast-task-problem");
      if (isUnmeasured)
        return [
          button(
            {},
            action(problems, () => this.measure()),
            "Measure this device, for the time",
          ),
        ];
      const download = action(problems, () =>
        this.tasks.start("tasks", { kind: "download", form: this.owner.read() }),
      );
      const hint =
        "The model, or a part of it, is still on Hugging Face. The forecast comes once it is here. A run would fetch it too.";
      return isRemote ? [h("p", { class: "hint" }, hint), button({}, download, "Download it now")] : [];
    });
  }
}

async function copy() {
  getSelection()?.selectAllChildren(part("command"));
  // Only loopback and HTTPS have a clipboard. Elsewhere the selection must do.
  const copying = navigator.clipboard?.writeText(part("command").textContent ?? "");
  const isCopied = await copying?.then(
    () => true,
    () => false,
  );
  say(part("copied"), isCopied ? "Copied" : "It is selected, so press Ctrl+C or ⌘C.");
}
