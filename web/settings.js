// The form's controls as flags of `lorakiln train`. A control has the name of its flag.

/** @import { Device, Form, Setup } from "./types.js" */
import { find, h, lines } from "./dom.js";

const ENDING = ".safetensors";

export class Settings {
  /** @param {Setup} setup */
  constructor(setup) {
    this.setup = setup;
    this.form = find("settings", HTMLFormElement);
    this.name = find("out-name", HTMLInputElement);
    this.folder = find("out-folder", HTMLInputElement);
    this.folder.placeholder = this.join(setup.folders[0], "loras");
    for (const control of this.controls()) {
      const usual = setup.form[control.name];
      if (usual && control instanceof HTMLInputElement) control.placeholder = String(usual);
      if (usual && control instanceof HTMLSelectElement) control.options[0].text = `${usual}, as the server`;
    }
  }

  controls() {
    return [...this.form.querySelectorAll("input"), ...this.form.querySelectorAll("select, textarea")]
      .filter(
        (control) =>
          control instanceof HTMLInputElement ||
          control instanceof HTMLSelectElement ||
          control instanceof HTMLTextAreaElement,
      )
      .filter((control) => control.name && control.type !== "radio");
  }

  /**
   * @param {string} folder
   * @param {string} name
   */
  join(folder, name) {
    return folder.replace(/[\\/]$/, "") + this.setup.separator + name;
  }

  /** What has been typed, without what follows from it. */
  typed() {
    /** @type {Form} */
    const form = {};
    for (const control of this.controls()) {
      if (control instanceof HTMLTextAreaElement) {
        form[control.name] = lines(control);
      } else if (control instanceof HTMLInputElement && control.type === "checkbox") {
        form[control.name] = control.checked;
      } else {
        form[control.name] = control.value.trim();
      }
    }
    return form;
  }

  /** The run's flags. */
  read() {
    const { "out-name": name, "out-folder": folder, ...form } = this.typed();
    const dataName = String(form.data)
      .split(/[\\/]/)
      .findLast((segment) => /[^.]/.test(segment));
    this.name.placeholder = dataName ?? "my-lora";
    const file = String(name || this.name.placeholder);
    form.out = this.join(
      String(folder || this.folder.placeholder),
      file.endsWith(ENDING) ? file : file + ENDING,
    );
    const prompts = form["sample-prompt"];
    if (Array.isArray(prompts) && prompts.length > 0) {
      form["sample-every"] = form["save-every"];
      form["sample-every-epochs"] = form["save-every-epochs"];
      if (!form.trigger)
        form["sample-prompt"] = prompts.map((prompt) => prompt.replace(/\[trigger\],? ?/g, ""));
    }
    return form;
  }

  /**
   * Changes the controls that `form` names.
   * @param {Form} form
   */
  write(form) {
    const out = typeof form.out === "string" && /^(.*)[\\/](.*)\.safetensors$/.exec(form.out);
    /** @type {Form} */
    const all = out ? { ...form, "out-folder": out[1], "out-name": out[2] } : form;
    for (const control of this.controls().filter(({ name }) => name in all)) {
      const value = all[control.name];
      if (
        control instanceof HTMLSelectElement &&
        ![...control.options].some((option) => option.value === value)
      ) {
        control.append(h("option", {}, String(value)));
      }
      if (control instanceof HTMLInputElement && control.type === "checkbox")
        control.checked = value === true;
      else control.value = Array.isArray(value) ? value.join("\n") : String(value);
    }
  }

  /** @param {Device[]} devices */
  offer(devices) {
    const select = find("device", HTMLSelectElement);
    for (const { device, name, problem } of devices) {
      const known = [...select.options].find((listed) => listed.value === device);
      const option = known ?? select.appendChild(h("option", { value: device }));
      option.text = `${device}: ${name}`;
      option.disabled = problem !== null;
    }
  }
}
