// The form: its fields as a request, and as drafts that outlast an example, a reload and the Back button.
import { byId, code, element, labelled } from "./dom.js";
import { parse } from "./json.js";

const FIELDS = ["system", "prompt", "schema", "tools", "budget", "temperature", "conflict"];
const BLANK = { system: "", schema: "", tools: "", temperature: 0, conflict: "error", later: [], image: null };
const NAMED = "tool:"; // before a tool's name, in the value of "Answer with"
const STORAGE_KEY = `wholeturn ${location.pathname}`;

const examples = (await (await fetch("examples.json")).json()).map(({ definition, ...fields }) => ({
  ...BLANK,
  ...fields,
  [fields.kind === "schema" ? "schema" : "tools"]: definition.join("\n"),
}));
const stored = recalled();
const drafts = stored.drafts; // an example becomes one when it is first changed
let chosen = stored.chosen; // among the examples, and then the drafts
let later = []; // the messages after the prompt
let image = null; // as a data URL
let changed = () => {};

export function start(onChange) {
  changed = onChange;
  load();
}

export function request() {
  const text = byId("prompt").value;
  const content = image ? [{ type: "image_url", image_url: { url: image } }, { type: "text", text }] : text;
  const system = byId("system").value ? [{ role: "system", content: byId("system").value }] : [];
  const number = (name, id) => (byId(id).value === "" ? {} : { [name]: byId(id).valueAsNumber });
  return {
    messages: [...system, { role: "user", content }, ...later.map((message) => ({ ...message }))],
    ...constraint(),
    ...number("max_tokens", "budget"),
    ...number("temperature", "temperature"),
    ...(byId("kind").value !== "text" && { on_conflict: byId("conflict").value, confidence: true, sources: true }),
  };
}

export function addMessages(messages) {
  later.push(...messages);
  // If a call were demanded again, the model could never say what the results mean.
  if (messages.at(-1).role === "tool") byId("kind").value = "auto";
  showMessages();
  edited();
}

function constraint() {
  const kind = byId("kind").value;
  if (kind === "text") return {};
  if (kind === "schema") {
    const schema = typed("schema", "JSON Schema");
    return { response_format: { type: "json_schema", json_schema: { name: "answer", schema } } };
  }
  const named = kind.startsWith(NAMED) && { type: "function", function: { name: kind.slice(NAMED.length) } };
  return { tools: tools(), tool_choice: named || kind };
}

function typed(id, label) {
  try {
    return parse(byId(id).value);
  } catch (error) {
    throw new Error(`${label}: this is not valid JSON. See ${error.message}.`);
  }
}

const nameOf = (tool) => tool?.get?.("function")?.get?.("name");

function tools() {
  const found = [typed("tools", "Tools")].flat();
  const odd = found.findIndex((tool) => typeof nameOf(tool) !== "string");
  if (odd < 0) return found;
  throw new Error(
    `Tools: entry ${odd + 1} is not a tool, which looks like {"type": "function", "function": {"name": …}}. ` +
      'For a schema, set "Answer with" to JSON.',
  );
}

function showKinds(kind) {
  let names = [];
  try {
    names = tools().map(nameOf);
  } catch {
    if (kind.startsWith(NAMED)) names = [kind.slice(NAMED.length)]; // the tools are being typed
  }
  byId("named").replaceChildren(...names.map((name) => new Option(`a call to ${name}`, NAMED + name)));
  byId("named").hidden = !names.length;
  byId("kind").value = kind;
  byId("kind").value ||= "required"; // that tool is gone
  byId("schema-row").hidden = kind !== "schema";
  byId("tools-row").hidden = kind === "schema" || kind === "text";
}

function showMessages() {
  const calls = later.flatMap((message) => message.tool_calls ?? []);
  const row = (message, index) => {
    const answered = calls.findLast((call) => call.id === message.tool_call_id)?.function.name ?? "a call";
    const title = { user: "User", assistant: "Assistant", tool: `Result of ${answered}` }[message.role];
    const oninput = ({ target }) => (message.content = target.value);
    const onclick = () => {
      later.splice(index, 1);
      showMessages();
      edited();
      byId("add").focus();
    };
    return element(
      "div",
      { className: "message" },
      element("button", { type: "button", ariaLabel: `Remove message ${index + 2}`, onclick }, "Remove"),
      ...labelled(`message-${index}`, title, { value: message.content, oninput }),
      ...(message.tool_calls ?? []).map((call) => code(`${call.function.name} ${call.function.arguments}`)),
    );
  };
  byId("later").replaceChildren(...later.map(row));
}

function refresh(kind = byId("kind").value) {
  showKinds(kind);
  byId("preview").hidden = byId("remove").hidden = !image;
  if (image && byId("preview").src !== image) byId("preview").src = image;
  const titles = [...examples.map(({ title }) => title), ...drafts.map(({ prompt }) => `Yours: ${prompt.slice(0, 40)}`)];
  byId("example").replaceChildren(...titles.map((title) => new Option(title)));
  byId("example").selectedIndex = chosen;
  remember();
  changed();
}

function load() {
  const fields = [...examples, ...drafts][chosen] ?? examples[(chosen = 0)];
  for (const id of FIELDS) byId(id).value = fields[id];
  ({ later, image } = structuredClone(fields));
  byId("image").value = "";
  showMessages();
  refresh(fields.kind);
}

function edited() {
  if (chosen < examples.length) chosen = examples.length + drafts.length;
  const fields = Object.fromEntries([...FIELDS, "kind"].map((id) => [id, byId(id).value]));
  drafts[chosen - examples.length] = { ...fields, later, image };
  refresh();
}

// Drafts last as long as the tab. A browser may have no storage, or too little for an image.
function remember() {
  for (const kept of [drafts, drafts.map((draft) => ({ ...draft, image: null }))]) {
    try {
      return sessionStorage.setItem(STORAGE_KEY, JSON.stringify({ version: 1, chosen, drafts: kept }));
    } catch {}
  }
}

function recalled() {
  try {
    const found = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
    if (found.version === 1) return found;
  } catch {}
  return { chosen: 0, drafts: [] };
}

function setImage(url) {
  image = url;
  edited();
}

byId("fields").addEventListener("input", edited);
byId("example").addEventListener("change", ({ target }) => {
  chosen = target.selectedIndex;
  load();
});
byId("add").addEventListener("click", () => {
  addMessages([{ role: later.at(-1)?.role === "assistant" ? "user" : "assistant", content: "" }]);
  byId(`message-${later.length - 1}`).focus();
});
byId("remove").addEventListener("click", () => {
  byId("image").value = "";
  setImage(null);
  byId("image").focus();
});
byId("image").addEventListener("change", ({ target: { files } }) => {
  if (!files.length) return setImage(null);
  const reader = new FileReader();
  reader.onload = () => setImage(reader.result);
  reader.onerror = () => (byId("error").textContent = `The image cannot be read: ${reader.error.message}`);
  reader.readAsDataURL(files[0]);
});
