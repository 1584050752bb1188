// Shows an answer: its text while it streams, then what wholeturn did to it, and a way to go on from it.
import { byId, code, element, grade, labelled, list, paragraph, place } from "./dom.js";
import { parse, spell } from "./json.js";
import { showTrace } from "./tokens.js";
import { showSources, showValues } from "./values.js";

const CAUSES = {
  max_tokens: "the budget ran out",
  context: "the context was full",
  deadline: "the time ran out",
  loop: "the model was repeating itself",
  invalid_output: "the model's output was invalid",
  conflict: "a call held a fact that its schema cannot",
  reasoning: "the model was still reasoning",
};
const ACTIONS = {
  respelt: "It was respelt.",
  omitted: "It was left out.",
  kept: "It looks like markup, but the model meant it or could not be asked.",
  rewritten: "The model was told why, and wrote it again.",
  forced: "A valid value was forced in its place.",
  declined: "It was declined, and not bent to fit.",
};

let said; // the answer so far

export function clearAnswer() {
  said = { content: "", reasoning: "", calls: [] };
  byId("answer").replaceChildren();
  byId("answer").className = "";
  for (const part of document.querySelectorAll(".ending")) part.hidden = true;
}

export function showDelta({ delta, logprobs }) {
  const scores = (logprobs?.content ?? []).map((token) => Math.exp(token.logprob));
  const className = scores.length ? grade(scores.reduce((a, b) => Math.min(a, b))) : "";
  const answer = byId("answer");
  if (delta.reasoning) answer.append(element("span", { className: "reasoning" }, delta.reasoning));
  if (delta.content && said.reasoning && !said.content) answer.append("\n");
  if (delta.content) answer.append(element("span", { className }, delta.content));
  said.reasoning += delta.reasoning ?? "";
  said.content += delta.content ?? "";
  for (const { id, function: called } of delta.tool_calls ?? []) {
    if (id) {
      said.calls.push({ id, type: "function", function: { name: called.name, arguments: "" } });
      answer.append(answer.hasChildNodes() ? "\n" : "", element("b", {}, called.name), " ");
    }
    said.calls.at(-1).function.arguments += called.arguments;
    answer.append(called.arguments);
  }
}

// `messages` are those of the request.
export function showEnding({ closure, corrections, trace, confidence, sources }, messages) {
  said.calls = said.calls.filter((call) => parsed(call.function.arguments) !== undefined); // not one that was cut
  const value = said.calls.length ? said.calls.map((call) => parsed(call.function.arguments)) : parsed(said.content);
  if (closure) showClosure(closure);
  if (corrections) showCorrections(corrections);
  showValues(value, confidence ?? [], sources ?? []);
  showSources(sources ?? [], messages);
  if (trace) showTrace(trace);
  // The trace's colours are exact. Those of the stream were for whole chunks.
  for (const span of byId("answer").querySelectorAll("span:not(.reasoning)")) span.className = "";

  const numbered = (n) => (said.calls.length > 1 ? ` (call ${n + 1})` : "");
  const titles = said.calls.map((call, n) => `What ${call.function.name} returned${numbered(n)}`);
  const replies = (titles.length ? titles : ["Your reply"]).flatMap((title, n) => labelled(`reply-${n}`, title));
  byId("replies").replaceChildren(...replies);
  byId("next").hidden = false;
}

export function showConflict(error) {
  const advice = 'Widen the schema. To get any valid value instead, change "If a fact does not fit".';
  showCorrections([{ ...error, action: "declined" }], paragraph(advice));
}

// The answer and what the user has replied, as messages.
export function nextMessages() {
  const { content, reasoning, calls } = said;
  const replies = [...byId("replies").querySelectorAll("textarea")].map(({ value }, n) =>
    calls.length ? { role: "tool", tool_call_id: calls[n].id, content: value } : { role: "user", content: value },
  );
  const made = { ...(reasoning && { reasoning }), ...(calls.length && { tool_calls: calls }) };
  return [{ role: "assistant", content, ...made }, ...replies];
}

function parsed(text) {
  try {
    return parse(text);
  } catch {
    return undefined;
  }
}

function showCorrections(corrections, ...more) {
  const told = ({ pointer, meant, rule, action }) => [
    ...["For ", place(pointer), " the model meant ", code(spell(meant))],
    `, but it ${rule}. ${ACTIONS[action]}`,
  ];
  const title = paragraph(element("b", {}, "What the model meant did not fit the schema."));
  byId("corrections").replaceChildren(title, list(corrections.map(told)), ...more);
  byId("corrections").hidden = false;
}

function showClosure(closure) {
  const done = [
    ...closure.cut.map((pointer) => ["It cut ", place(pointer), " short."]),
    ...closure.filled.map((pointer) => ["It filled in ", place(pointer), "."]),
    ...closure.withheld.map(({ name, reason }) => ["It withheld a call to ", code(name ?? "a tool"), `: ${reason}.`]),
    ...(closure.reasoning_ended ? [["It ended the reasoning, so that the model would answer."]] : []),
    ...(closure.valid ? [] : [["The answer is a fragment, and is not valid."]]),
  ];
  byId("closure").replaceChildren(
    paragraph(element("b", {}, `wholeturn stepped in, because ${CAUSES[closure.cause] ?? closure.cause}.`)),
    list(done),
    element("pre", {}, `"closure": ${JSON.stringify(closure)}`),
  );
  byId("closure").hidden = false;
}
