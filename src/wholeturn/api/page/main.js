// The form: from its fields to a request, and what the server says of it.
import { clearAnswer, showDelta, showEnding } from "./answer.js";
import { byId, code, element, list, paragraph } from "./dom.js";
import { call, chunks, root } from "./server.js";
import { asCurl, asPython } from "./snippets.js";

const TYPING_PAUSE_MS = 350;
const ENFORCERS = { grammar: "by the grammar", validator: "by the validator", nothing: "not enforced" };

const examples = await (await fetch("examples.json")).json();
let model = "";
let image = null; // as a data URL
let sending = new AbortController();
let checking = new AbortController();
let typing;

const key = () => byId("key").value.trim();

function definition() {
  // A long id in a schema must not be rounded on its way through JavaScript.
  const exact = (_, value, context) =>
    Math.abs(value) > Number.MAX_SAFE_INTEGER && typeof value === "number" && JSON.rawJSON
      ? JSON.rawJSON(context.source)
      : value;
  try {
    return JSON.parse(byId("definition").value, exact);
  } catch (error) {
    throw new Error(`${byId("definition-label").textContent}: this is not valid JSON. ${error.message}`);
  }
}

function constraint() {
  const kind = byId("kind").value;
  if (kind === "text") return {};
  if (kind !== "schema") return { tools: [definition()].flat(), tool_choice: kind };
  return { response_format: { type: "json_schema", json_schema: { name: "answer", schema: definition() } } };
}

function request() {
  const text = byId("prompt").value;
  const content = image ? [{ type: "image_url", image_url: { url: image } }, { type: "text", text }] : text;
  const number = (name, id) => (byId(id).value === "" ? {} : { [name]: byId(id).valueAsNumber });
  return {
    model,
    messages: [{ role: "user", content }],
    ...constraint(),
    ...number("max_tokens", "budget"),
    ...number("temperature", "temperature"),
    confidence: true,
  };
}

function showError(error) {
  byId("error").textContent = error.code ? `${error.message} (${error.code})` : error.message;
  if (error.code === "invalid_api_key") {
    byId("key-row").hidden = false;
    byId("key").focus();
  }
}

async function connect() {
  const { data } = await (await call("v1/models", { key: key() })).json();
  byId("model").textContent = model = data[0].id;
  byId("error").textContent = "";
  refresh();
}

async function send() {
  sending.abort();
  const { signal } = (sending = new AbortController());
  clearAnswer();
  byId("error").textContent = "";
  byId("status").textContent = "Waiting for the model…";
  byId("stop").disabled = false;
  try {
    if (!model) await connect();
    const body = { ...request(), trace: true, logprobs: true, stream: true, stream_options: { include_usage: true } };
    const said = [];
    for await (const chunk of chunks(await call("v1/chat/completions", { key: key(), body, signal }))) {
      said.push(...(chunk.warnings ?? []));
      if (chunk.usage) {
        said.push(`${chunk.usage.prompt_tokens} tokens read, ${chunk.usage.completion_tokens} written.`);
      }
      for (const choice of chunk.choices) {
        byId("status").textContent = "Writing…";
        showDelta(choice);
        if (choice.finish_reason) {
          said.unshift(`Finished with "${choice.finish_reason}".`);
          showEnding(choice);
        }
      }
    }
    byId("status").textContent = said.join(" ");
  } catch (error) {
    if (signal !== sending.signal) return; // a newer request has the page
    byId("status").textContent = signal.aborted ? "Stopped." : "Failed.";
    if (!signal.aborted) showError(error);
  }
  byId("stop").disabled = true;
}

async function check() {
  checking.abort();
  const { signal } = (checking = new AbortController());
  const refused = (message) => element("p", { className: "refused" }, message);
  const described = ({ name, error, shortest, tokens, keywords }) =>
    error
      ? [refused(`${name}: ${error}`)]
      : [
          shortest === null
            ? paragraph(`${name}: no shortest answer was found, so a cut answer may not be closed.`)
            : paragraph(`${name}: the shortest answer is `, code(shortest.slice(0, 300)), `, in ${tokens} tokens.`),
          list(keywords.map(({ keyword, place, by }) => [code(keyword), ` at #${place}: ${ENFORCERS[by]}`])),
        ];
  try {
    const body = { messages: [{ role: "user", content: "Hello" }], ...constraint() };
    const report = await (await call("page/check", { key: key(), body, signal })).json();
    const verdict = report.servable ? paragraph("This can be served.") : refused(report.error ?? "This is refused.");
    byId("check").replaceChildren(verdict, ...report.parts.flatMap(described));
  } catch (error) {
    if (!signal.aborted) byId("check").replaceChildren(refused(error.message));
  }
}

function showSnippets() {
  for (const [id, written] of [["curl", asCurl], ["python", asPython]]) {
    if (!byId(id).parentElement.open) continue; // with an image they are long
    try {
      byId(id).textContent = written(root, request(), !byId("key-row").hidden);
    } catch (error) {
      byId(id).textContent = error.message;
    }
  }
}

function refresh() {
  const kind = byId("kind").value;
  byId("definition-row").hidden = kind === "text";
  byId("definition-label").textContent = kind === "schema" ? "JSON Schema" : "Tools";
  byId("preview").hidden = byId("remove").hidden = !image;
  showSnippets();
  clearTimeout(typing);
  if (model && kind !== "text") typing = setTimeout(check, TYPING_PAUSE_MS);
}

function load({ prompt, kind, definition, budget }) {
  byId("prompt").value = prompt;
  byId("kind").value = kind;
  byId("definition").value = definition.join("\n");
  byId("budget").value = budget;
  refresh();
}

function setImage(url) {
  image = url;
  if (url) byId("preview").src = url;
  else byId("image").value = "";
  refresh();
}

byId("form").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
byId("form").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("form").requestSubmit();
});
byId("form").addEventListener("input", refresh);
byId("key").addEventListener("change", () => connect().catch(showError));
byId("stop").addEventListener("click", () => sending.abort());
byId("example").addEventListener("change", ({ target }) => load(examples[target.selectedIndex]));
byId("remove").addEventListener("click", () => {
  setImage(null);
  byId("image").focus();
});
byId("image").addEventListener("change", ({ target: { files } }) => {
  if (!files.length) return setImage(null);
  const reader = new FileReader();
  reader.onload = () => setImage(reader.result);
  reader.onerror = () => showError(reader.error);
  reader.readAsDataURL(files[0]);
});
for (const snippet of document.querySelectorAll(".snippet")) snippet.addEventListener("toggle", showSnippets);

byId("example").append(...examples.map(({ title }) => new Option(title)));
load(examples[0]);
connect().catch(showError);
