// JSON as it was typed. `JSON.parse` puts keys such as "2023" first and rounds long numbers, so here an
// object is read into a Map, and a number keeps its spelling.
export class Digits {
  constructor(text) {
    this.text = text;
  }
}

const TOKEN = /"(?:[^"\\\0-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?|\w+|\S/g;
const PYTHON_WORDS = { true: "True", false: "False", null: "None" };
const LINE_CHARS = 60;

export function parse(text) {
  const tokens = [...text.matchAll(TOKEN), { 0: "", index: text.trimEnd().length }];
  let at = 0;
  const take = (token) => tokens[at][0] === token && ++at;

  function fail(wanted) {
    const { 0: found, index } = tokens[at];
    const lines = text.slice(0, index).split("\n");
    const seen = { "": "the end", '"': "a string that is not closed, or has a bad escape" };
    const place = `line ${lines.length}, column ${lines.at(-1).length + 1}`;
    throw new SyntaxError(`${place}: expected ${wanted}, but found ${Object.hasOwn(seen, found) ? seen[found] : found}`);
  }

  function listed(close, item) {
    const items = [];
    if (take(close)) return items;
    do items.push(item());
    while (take(","));
    return take(close) ? items : fail(`a comma or ${close}`);
  }

  function member() {
    const key = /^"./s.test(tokens[at][0]) ? value() : fail("a key in double quotes");
    return take(":") ? [key, value()] : fail("a colon");
  }

  function value() {
    if (take("{")) return new Map(listed("}", member));
    if (take("[")) return listed("]", value);
    if (/^-?\d/.test(tokens[at][0])) return new Digits(tokens[at++][0]);
    return /^(".+|true|false|null)$/s.test(tokens[at][0]) ? JSON.parse(tokens[at++][0]) : fail("a value");
  }

  const whole = value();
  return take("") ? whole : fail("the end");
}

// As JSON or as a Python literal. What is short stays on one line.
export function spell(value, python = false, indent = "") {
  if (value instanceof Digits) return value.text;
  if (python && (value === null || typeof value === "boolean")) return PYTHON_WORDS[value];
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  const inner = indent + (python ? "    " : "  ");
  const members = () => (value instanceof Map ? [...value] : Object.entries(value));
  const [open, close, items] = Array.isArray(value)
    ? ["[", "]", value.map((item) => spell(item, python, inner))]
    : ["{", "}", members().map(([key, item]) => `${spell(key)}: ${spell(item, python, inner)}`)];
  const line = items.join(", ");
  if (line.length <= LINE_CHARS && !line.includes("\n")) return open + line + close;
  return `${open}\n${inner}${items.join(`,\n${inner}`)}\n${indent}${close}`;
}

export function valueAt(value, pointer) {
  const steps = pointer.split("/").slice(1).map((step) => step.replaceAll("~1", "/").replaceAll("~0", "~"));
  return steps.reduce((outer, step) => (outer instanceof Map ? outer.get(step) : outer?.[step]), value);
}
