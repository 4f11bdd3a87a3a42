// The view that sets up a run.

/** @import { Device, Filled, Problem, Setup } from "../types.js" */
/** @import { Child } from "../dom.js" */
import { Failure, get, problemOf, RECONNECTED, send } from "../api.js";
import { ask, labelled } from "../dialog.js";
import { action, button, h, mount, notes, onSubmit, part, showProblem } from "../dom.js";
import { pick } from "../picker.js";
import { listenForPictures } from "../pictures/adding.js";
import { saveDrafts } from "../pictures/drafts.js";
import { Gallery } from "../pictures/gallery.js";
import { Tasks } from "../tasks.js";
import { count, lastPart, listed } from "../words.js";
import { Fields } from "./fields.js";
import { ForecastPanel } from "./forecast.js";
import { Settings } from "./settings.js";
import { reword, rewordProblem, shownAs } from "./wording.js";

/** The flags and the keys that the gallery and its tasks go by. */
const OF_PICTURES =
  /^(model|pictures\.|held_out\.|hardware\.|samples\.score_model|(folders|data|reg-data|out|resolution|trigger|caption|seed|set)$)/;

/** Listing them starts each driver, so it is done once. @type {Device[] | undefined} */
let devices;

/**
 * @param {Setup} setup
 * @param {string} source The id of a run to take the settings of, if any.
 * @param {AbortSignal} signal Fires when another view takes over.
 */
export function showNewRun(setup, source, signal) {
  document.title = "New run · lorakiln";
  mount("new-run-view");
  const view = new NewRun(setup, signal);
  if (!source) return;
  // A reload must not take back what has been typed since.
  history.replaceState(null, "", "#new");
  action(part("fill-problem"), async () =>
    view.fill(await get(`runs/${source}/form`), "the settings of that run"),
  )();
}

class NewRun {
  /**
   * @param {Setup} setup
   * @param {AbortSignal} signal
   */
  constructor(setup, signal) {
    this.setup = setup;
    this.signal = signal;
    this.settings = new Settings(setup);
    this.fields = new Fields(setup);
    const tasks = new Tasks(signal);
    const owner = {
      read: () => this.settings.read(),
      reword: (/** @type {string} */ text) => reword(text, this.fields),
      showFaults: this.showFaults.bind(this),
      onTaskEnded: () => {
        this.forecast.refresh();
        this.gallery.load();
      },
    };
    this.forecast = new ForecastPanel(owner, tasks, signal);
    this.gallery = new Gallery(tasks, owner.reword, this.forecast.refresh, signal);
    this.offerUndo();
    this.offerPresets();
    this.offerDevices();
    this.listenToFields();
    this.listenToButtons();
    listenForPictures(this.settings, this.gallery, () => this.changed(), signal);
    addEventListener(
      RECONNECTED,
      () => {
        this.offerDevices();
        this.forecast.refresh();
      },
      { signal },
    );
    this.changed();
  }

  async offerDevices() {
    devices ??= await get("devices").catch(() => undefined);
    this.fields.offer(devices ?? []);
  }

  offerPresets() {
    for (const { name, purpose } of this.setup.presets) {
      const radio = h("input", { type: "radio", name: "recipe", value: name });
      radio.addEventListener("change", () => this.takePreset(name));
      part("presets").append(h("label", {}, radio, h("b", {}, name), h("small", {}, purpose)));
    }
  }

  listenToFields() {
    let timer = 0;
    /** @param {Event} event */
    const take = ({ target, type }) => {
      const control = [...this.fields.controls.values()].find(({ input }) => input === target);
      if (!control) return;
      const { name, kind } = control.field;
      this.settings.edit(name, control.read());
      clearTimeout(timer);
      // Half a path names nothing, so a path counts once it is left.
      if (type === "input") timer = kind === "path" ? 0 : setTimeout(() => this.changed(), 200);
      else if (name === "model" && this.settings.state.isDemo) this.leaveDemo();
      else this.changed();
    };
    part("settings").addEventListener("input", take);
    part("settings").addEventListener("change", take);
    onSubmit("settings", () => {});
  }

  listenToButtons() {
    const problems = part("fill-problem");
    /** @type {(id: string, work: () => Promise<unknown>, place?: Element) => void} */
    const on = (id, work, place = problems) => part(id).addEventListener("click", action(place, work));
    on("start", () => this.start(), part("start-problem"));
    on("demo-run", async () => open(await send("runs", await send("demo"))));
    on("demo-fill", async () => this.fill({ form: await send("demo"), notices: [] }, "the demo", true));
    on("load", () => this.loadConfig());
    on("clear", async () =>
      this.replace(() => this.settings.clear(), "The form has its usual values again."),
    );
  }

  changed() {
    if (this.signal.aborted) return;
    const form = this.settings.read();
    this.fields.show(this.settings.values(), this.settings.usualOut());
    for (const radio of part("presets").querySelectorAll("input"))
      radio.checked = radio.value === this.settings.state.preset;
    showProblem(part("start-problem"), null);
    this.forecast.refresh();
    const counts = (/** @type {string} */ name) =>
      OF_PICTURES.test(this.fields.definitions.get(name)?.key ?? name);
    this.gallery.show(Object.fromEntries(Object.entries(form).filter(([name]) => counts(name))));
  }

  /**
   * Makes a change to many fields, says so, and offers to undo it.
   * @param {() => void} change
   * @param {string} words
   * @param {Child[]} more
   */
  replace(change, words, ...more) {
    if (this.signal.aborted) return;
    this.settings.remember(words);
    change();
    this.offerUndo(...more);
    this.changed();
  }

  /** @param {Child[]} more */
  offerUndo(...more) {
    const earlier = this.settings.earlier();
    if (!earlier) return;
    const undo = () => {
      this.settings.undo();
      this.offerUndo();
      this.changed();
      part("filled").querySelector("button")?.focus();
    };
    const [words, label] = earlier.isUndone
      ? ["The form is as it was before.", "Redo"]
      : [earlier.words, "Undo"];
    const line = h("p", { class: "tools" }, h("span", {}, words), button({}, undo, label));
    part("filled").replaceChildren(h("div", { class: "banner" }, line, ...more));
  }

  /**
   * @param {Filled} filled
   * @param {string} source
   */
  fill({ form, notices }, source, isDemo = false) {
    const remarks = notes(
      count(notices.length, "note"),
      notices.map((text) => reword(text, this.fields)),
    );
    this.replace(() => this.settings.load(form, isDemo), `The form now has ${source}.`, remarks);
    part("preset-note").replaceChildren();
  }

  leaveDemo() {
    this.replace(() => this.settings.leaveDemo(), "The demo’s settings have made way for the usual ones.");
  }

  /** @param {string} preset */
  takePreset(preset) {
    if (this.settings.state.isDemo) this.leaveDemo();
    this.settings.change({ preset });
    const kept = this.settings.overruling();
    const giveUp = () => {
      this.replace(() => this.settings.dropEdits(kept), "The preset’s values have replaced yours.");
      part("preset-note").replaceChildren();
    };
    const words = `What you typed stays in ${listed(kept.map((name) => `“${this.fields.label(name)}”`))}.`;
    const note = h(
      "p",
      { class: "tools hint" },
      h("span", {}, words),
      button({}, giveUp, "Use the preset’s"),
    );
    part("preset-note").replaceChildren(...(kept.length > 0 ? [note] : []));
    this.changed();
  }

  async loadConfig() {
    const path = await pick("config", "", this.setup);
    if (!path) return;
    const load = async (/** @type {string[]} */ ignore) =>
      this.fill(await send("config", { path, ignore }), `the settings of ${lastPart(path)}`);
    await load([]).catch((error) => {
      const keys = error instanceof Failure && /--ignore ([\w.,-]*\w)/.exec(error.remedy)?.[1];
      if (!keys) throw error;
      const problems = h("div");
      const ignore = Object.assign(h("input", { spellcheck: "false" }), { value: keys });
      showProblem(problems, {
        message: error.message,
        remedy: "the rest of the config can be loaded without them",
      });
      const answer = {
        label: "Load the rest",
        isPrimary: true,
        work: () => load(ignore.value.split(/[,\s]+/).filter(Boolean)),
      };
      return ask("Some settings cannot be honoured", [problems, labelled("Leave out", ignore)], [answer]);
    });
  }

  /** @param {[string | null, Problem][]} faults Each has the flag that it is about, if that is known. */
  showFaults(faults) {
    const values = this.settings.values();
    /** @type {Map<string, Problem>} */
    const placed = new Map();
    for (const [flag, problem] of faults) {
      if (flag) placed.set(shownAs(flag, problem, values), rewordProblem(problem, this.fields));
    }
    this.fields.showProblems(placed);
    const [flag, problem] = faults[0] ?? [];
    const show =
      flag &&
      problem &&
      button({}, () => this.fields.reveal(shownAs(flag, problem, values))?.input.focus(), "Go to the field");
    showProblem(
      part("forecast-problem"),
      problem ? rewordProblem(problem, this.fields) : null,
      ...(show ? [show] : []),
    );
  }

  async start() {
    const form = this.settings.read();
    const missing = [form.model ? "" : "model", form.data || form.folders ? "" : "data"].find(Boolean);
    if (missing) {
      part(missing).focus();
      const message = `no ${missing === "model" ? "model" : "picture folder"} is chosen`;
      throw new Failure({ message, remedy: "type its path, or browse for it" }, 400);
    }
    const unsaved = await saveDrafts();
    const warning = `${count(unsaved, "caption")} could not be saved, and the run would read what the files have. The page keeps your text.`;
    if (
      unsaved > 0 &&
      !(await ask("Start without those captions?", [h("p", {}, warning)], [{ label: "Start anyway" }]))
    )
      return;
    const leave = (/** @type {{ id: string }} */ run) => {
      this.settings.forget();
      open(run);
    };
    await send("runs", form).then(leave, (error) => {
      const problem = problemOf(error);
      if (!(error instanceof Failure) || error.status === 0) throw error;
      if (error.field)
        this.fields.reveal(shownAs(error.field, problem, this.settings.values()))?.input.focus();
      this.showFaults([[error.field, problem]]);
      throw new Failure(rewordProblem(problem, this.fields), error.status);
    });
  }
}

/** @param {{ id: string }} run */
function open({ id }) {
  location.hash = `run/${id}`;
}
