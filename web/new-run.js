// The view that sets up a run.

/** @import { Device, Form, Preview, Setup } from "./types.js" */
import { get, inTurn, problemOf, send } from "./api.js";
import { h, mount, notes, part, render, say, showProblem } from "./dom.js";
import { Gallery } from "./gallery.js";
import { meters, placement } from "./memory.js";
import { listenForBrowsing } from "./picker.js";
import { FIRST, PRESETS } from "./presets.js";
import { Settings } from "./settings.js";
import { count, sentence } from "./words.js";

/** Where the form waits while the tab shows something else. */
const DRAFT = "lorakiln-form-1";
/** The flags that change what the gallery shows. */
const OF_PICTURES = [
  "model",
  "vae",
  "clip-l",
  "t5",
  "text-encoder",
  "data",
  "references",
  "out",
  "resolution",
  "repeats",
  "trigger",
  "caption",
  "caption-lines",
  "held-out",
  "seed",
];

/** @type {Promise<Device[]> | undefined} */
let devices;

/** @param {AbortSignal} signal Fires when another view takes over. */
export async function showNewRun(signal) {
  document.title = "New run · lorakiln";
  /** @type {Setup | null} */
  const setup = await get("setup").catch(() => null);
  if (signal.aborted) return;
  if (!setup) return void setTimeout(() => signal.aborted || showNewRun(signal), 1000);
  mount("new-run-view");
  new NewRun(setup, signal);
}

class NewRun {
  /**
   * @param {Setup} setup
   * @param {AbortSignal} signal
   */
  constructor(setup, signal) {
    this.signal = signal;
    this.settings = new Settings(setup);
    this.gallery = new Gallery(signal);
    this.forecast = inTurn(() => this.showForecast());
    this.isStarting = false;
    const draft = sessionStorage.getItem(DRAFT);
    this.settings.write(draft ? JSON.parse(draft) : FIRST);
    devices ??= get("devices").catch(() => []);
    devices.then((all) => signal.aborted || this.settings.offer(all));
    this.listen(this.settings.form);
    this.changed();
  }

  /** @param {HTMLFormElement} form */
  listen(form) {
    let timer = 0;
    form.addEventListener("input", ({ target }) => {
      clearTimeout(timer);
      if (!(target instanceof HTMLElement) || target.closest(".path")) return;
      if (target instanceof HTMLInputElement && target.type === "radio")
        this.settings.write(PRESETS[target.value]);
      timer = setTimeout(() => this.changed(), 200);
    });
    // Half a path names nothing, so a path counts once it is left.
    form.addEventListener("change", () => this.changed());
    form.addEventListener("submit", (event) => event.preventDefault());
    listenForBrowsing(form, () => this.changed());
    part("start").addEventListener("click", () => {
      const form = this.settings.read();
      const missing = ["model", "data"].find((flag) => !form[flag]);
      if (!missing) return this.start(async () => form, "start-problem");
      part(missing).focus();
      const message = `no ${missing === "model" ? "model" : "picture folder"} is chosen`;
      showProblem(part("start-problem"), { message, remedy: "type its path, or browse for it" });
    });
    part("demo-run").addEventListener("click", () => this.start(() => send("demo"), "demo-problem"));
    part("demo-fill").addEventListener("click", () => this.fillDemo());
    part("copy").addEventListener("click", async () => {
      getSelection()?.selectAllChildren(part("command"));
      // Only loopback and HTTPS have a clipboard. Elsewhere the selection must do.
      await navigator.clipboard?.writeText(part("command").textContent ?? "");
    });
  }

  changed() {
    if (this.signal.aborted) return;
    sessionStorage.setItem(DRAFT, JSON.stringify(this.settings.typed()));
    const form = this.settings.read();
    for (const radio of this.settings.form.querySelectorAll("input")) {
      if (radio.type !== "radio") continue;
      const typed = this.settings.typed();
      radio.checked = ["rank", "lr", "flip"].every((flag) => typed[flag] === PRESETS[radio.value][flag]);
    }
    showProblem(part("start-problem"), null);
    this.forecast();
    this.gallery.show(Object.fromEntries(OF_PICTURES.map((flag) => [flag, form[flag]])));
  }

  async showForecast() {
    if (this.signal.aborted) return;
    const form = this.settings.read();
    const panel = part("forecast");
    panel.setAttribute("aria-busy", "true");
    /** @type {Preview} */
    const { command, config, forecast, error, notices } = await send("plan", form).catch((error) => {
      return { command: "", config: "", forecast: null, error: problemOf(error), notices: [] };
    });
    if (this.signal.aborted) return;
    panel.removeAttribute("aria-busy");
    const isWhole = Boolean(form.model && form.data);
    const hint = isWhole
      ? "What is not here yet will be fetched from Hugging Face when the run starts, and the forecast comes then."
      : "Choose a model and pictures to see what memory the run will take.";
    // The gallery tells of the pictures.
    const remarks = notices
      .filter((notice) => !/^(leaving out|only the first|\d+ )/.test(notice))
      .map(sentence);
    const problem = isWhole || !command ? error : null;
    showProblem(part("forecast-problem"), problem);
    render(panel, [forecast, remarks, hint, !problem], () => [
      !forecast && !problem && h("p", { class: "hint" }, hint),
      ...(forecast ? [...meters(forecast), ...placement(forecast)] : []),
      notes(count(remarks.length, "note"), remarks),
    ]);
    // A line may break between words, and not at a flag's dashes.
    render(part("command"), command, () =>
      command.split(/( )/).map((word) => (word === " " ? word : h("span", { class: "word" }, word))),
    );
    say(part("config"), config);
  }

  async fillDemo() {
    try {
      /** @type {Form} */
      const form = await send("demo");
      this.settings.form.reset();
      this.settings.write(form);
      this.changed();
    } catch (error) {
      showProblem(part("demo-problem"), problemOf(error));
    }
  }

  /**
   * @param {() => Promise<Form>} form
   * @param {string} place Where a refusal is shown.
   */
  async start(form, place) {
    if (this.isStarting) return;
    this.isStarting = true;
    const problems = part(place);
    try {
      await this.gallery.saved();
      /** @type {{ id: string }} */
      const { id } = await send("runs", await form());
      location.hash = `run/${id}`;
    } catch (error) {
      showProblem(problems, problemOf(error));
    }
    this.isStarting = false;
  }
}
