// The program's messages in the form's words, where they speak of flags and keys.

/** @import { Form, Problem } from "../types.js" */
/** @import { Fields } from "./fields.js" */
import { Failure } from "../api.js";

/** @type {Record<string, string | undefined>} */
const REMEDIES = {
  integer: "give a whole number in digits alone, such as 1000",
  number: "give a number with a point before any decimals, such as 0.5",
};

/**
 * @param {string} text
 * @param {Fields} fields
 */
export function reword(text, fields) {
  /** @type {(whole: string, name: string | undefined) => string} */
  const named = (whole, name) => {
    const label = name && fields.label(name);
    return label ? `“${label}”` : whole;
  };
  return text
    .replace(/--set ([\w.]+)=([\w-]+)/g, (whole, key, value) => {
      const name = fields.ofKey(key)?.name;
      return name ? `setting ${named(key, name)} to ${value}` : whole;
    })
    .replace(
      /\b(add|leave) (--[\w-]+)( out)?/g,
      (_, verb, flag) => `${verb === "add" ? "fill in" : "clear"} ${flag}`,
    )
    .replace(/'--([\w-]+)[^']*'|`--([\w-]+)`|(?<![\w/-])--([a-z][\w-]*)/g, (whole, ...names) =>
      named(whole, names[0] ?? names[1] ?? names[2]),
    )
    .replace(/`([a-z_\d]+(?:\.[a-z_\d]+)+|folders)`/g, (whole, key) => named(whole, fields.ofKey(key)?.name))
    .replace(/^the argument /, "");
}

/**
 * @param {Problem} problem
 * @param {Fields} fields
 * @returns {Problem}
 */
export function rewordProblem(problem, fields) {
  if (problem instanceof Failure && problem.status === 0) return problem;
  const { message, remedy } = problem;
  // The parser of the command line has words of its own.
  const [, value, flag, cause] =
    /^invalid value '(.*)' for '--([\w-]+)[^']*'(?:: (.*))?$/.exec(message) ?? [];
  if (!flag) return { message: reword(message, fields), remedy: reword(remedy, fields) };
  const usual = REMEDIES[fields.definitions.get(flag)?.kind ?? ""];
  return { message: `${reword(`--${flag}`, fields)} cannot be ${value}`, remedy: usual ?? cause ?? remedy };
}

/**
 * The field on the page that holds the flag which the server has found at fault.
 * @param {string} flag
 * @param {Problem} problem
 * @param {Form} values
 */
export function shownAs(flag, { message }, values) {
  const isNamed = (/** @type {string} */ name) =>
    [values[name] ?? []].flat().some((path) => path && message.includes(String(path)));
  if (flag === "out")
    return isNamed("out-folder") && !message.includes("earlier run") ? "out-folder" : "out-name";
  if (flag === "data" && isNamed("more-data")) return "more-data";
  if (flag.startsWith("sample-every") && !values[flag]) return flag.replace("sample", "save");
  return flag;
}
