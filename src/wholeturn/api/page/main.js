// Sends the form's request, and has the server check it while it is typed.
import { clearAnswer, nextMessages, showConflict, showDelta, showEnding } from "./answer.js";
import { byId, code, element, list, paragraph } from "./dom.js";
import * as form from "./form.js";
import { call, chunks, root } from "./server.js";
import { asCurl, asPython } from "./snippets.js";

const TYPING_PAUSE_MS = 350;
const ENFORCERS = { grammar: "by the grammar", validator: "by the validator", nothing: "not enforced" };
const FOR_THE_PAGE = { trace: true, logprobs: true, stream: true, stream_options: { include_usage: true } };

let model = "";
let sending = new AbortController();
let checking = new AbortController();
let typing;

const key = () => byId("key").value.trim();

function showError(error) {
  if (error.code === "invalid_api_key") {
    const rejected = "The server does not accept this API key.";
    byId("key-error").textContent = key() ? rejected : "This server needs an API key.";
    byId("key-row").hidden = false;
    byId("key-row").scrollIntoView({ block: "nearest" });
    byId("key").focus();
  } else if (error.code === "value_conflict") {
    showConflict(error);
  } else {
    byId("error").textContent = error.code ? `${error.message} (${error.code})` : error.message;
  }
}

// Before each request too, since the server may have been restarted with another model.
async function connect(signal) {
  const { data } = await (await call("v1/models", { key: key(), signal })).json();
  byId("key-error").textContent = byId("error").textContent = "";
  if (model === data[0].id) return;
  byId("model").textContent = model = data[0].id;
  refresh();
}

async function send() {
  sending.abort();
  const { signal } = (sending = new AbortController());
  clearAnswer();
  byId("error").textContent = "";
  byId("status").textContent = "Waiting for the model…";
  byId("stop").disabled = false;
  byId("answer-title").scrollIntoView({ block: matchMedia("(max-width: 50rem)").matches ? "start" : "nearest" });
  try {
    const request = form.request();
    await connect(signal);
    const body = { model, ...request, ...FOR_THE_PAGE };
    const said = [];
    for await (const chunk of chunks(await call("v1/chat/completions", { key: key(), body, signal }))) {
      said.push(...(chunk.warnings ?? []));
      if (chunk.usage) {
        said.push(`${chunk.usage.prompt_tokens} tokens read, ${chunk.usage.completion_tokens} written.`);
      }
      for (const choice of chunk.choices) {
        byId("status").textContent = "Writing…";
        showDelta(choice);
        if (choice.finish_reason && choice.finish_reason !== "abort") {
          said.unshift(`Finished with "${choice.finish_reason}".`);
          showEnding(choice, request.messages);
        }
      }
    }
    byId("status").textContent = said.join(" ");
  } catch (error) {
    if (signal !== sending.signal) return; // a newer request has the page
    const declined = error.code === "value_conflict";
    byId("status").textContent = signal.aborted ? "Stopped." : declined ? "Declined, with a 422 error." : "Failed.";
    if (!signal.aborted) {
      byId("answer").className = "failed"; // what was streamed is no answer
      showError(error);
    }
  }
  byId("stop").disabled = true;
}

// The server takes the very request that Send would, as far as its first token.
async function check() {
  checking.abort();
  const { signal } = (checking = new AbortController());
  const refused = (message) => element("p", { className: "refused" }, message);
  const described = ({ name, shortest, tokens, keywords }) => [
    shortest === null
      ? paragraph(`${name}: no shortest answer was found, so a cut answer may not be closed.`)
      : paragraph(`${name}: the shortest answer is `, code(shortest.slice(0, 300)), `, in ${tokens} tokens.`),
    list(keywords.map(({ keyword, place, by }) => [code(keyword), ` at #${place}: ${ENFORCERS[by]}`])),
  ];
  try {
    const { warnings, parts } = await (await call("page/check", { key: key(), body: form.request(), signal })).json();
    byId("check").replaceChildren(
      paragraph(warnings.length ? "This can be served, but not quite as it is written:" : "This can be served."),
      ...warnings.map(refused),
      ...parts.flatMap(described),
    );
  } catch (error) {
    const isRefusal = error.type === "invalid_request_error";
    if (!signal.aborted) byId("check").replaceChildren(refused((isRefusal ? "This is refused. " : "") + error.message));
  }
}

function showSnippets() {
  for (const [id, written] of [["curl", asCurl], ["python", asPython]]) {
    if (!byId(id).parentElement.open) continue; // with an image they are long
    try {
      byId(id).textContent = written(root, { model, ...form.request() }, !byId("key-row").hidden);
    } catch (error) {
      byId(id).textContent = error.message;
    }
  }
}

function refresh() {
  showSnippets();
  clearTimeout(typing);
  if (model) typing = setTimeout(check, TYPING_PAUSE_MS);
}

function onSubmit(id, handle) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    handle();
  });
  byId(id).addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId(id).requestSubmit();
  });
}

onSubmit("form", send);
onSubmit("next", () => {
  form.addMessages(nextMessages());
  send();
});
byId("key").addEventListener("change", () => connect().catch(showError));
byId("stop").addEventListener("click", () => sending.abort());
for (const snippet of document.querySelectorAll(".snippet")) snippet.addEventListener("toggle", showSnippets);

form.start(refresh);
connect().catch(showError);
