// Shows an answer: its text while it streams, and then its closure, tokens and confidence.
import { byId, code, element, list, paragraph } from "./dom.js";

const ORIGINS = {
  chosen: "The model chose this token.",
  drafted: "This token was guessed ahead, and the model agreed.",
  forced: "The grammar allowed nothing else here.",
  written: "wholeturn wrote this token, to keep the answer valid.",
};
const CAUSES = {
  max_tokens: "the budget ran out",
  context: "the context was full",
  deadline: "the time ran out",
  loop: "the model was repeating itself",
  invalid_output: "the model's output was invalid",
  reasoning: "the model was still reasoning",
};
const STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity };

const grade = (probability) => (probability >= 0.9 ? "sure" : probability >= 0.5 ? "unsure" : "doubtful");
const percent = (probability) => `${(probability * 100).toFixed(1)}%`;
const place = (pointer) => (pointer === "" ? "the whole value" : code(pointer));

let traced = [];
let selected = 0;

export function clearAnswer() {
  byId("answer").replaceChildren();
  for (const id of ["closure", "tokens-part", "confidence-part", "steers-part", "rendered-part"]) {
    byId(id).hidden = true;
  }
}

export function showDelta({ delta, logprobs }) {
  const scores = (logprobs?.content ?? []).map((token) => Math.exp(token.logprob));
  const className = scores.length ? grade(scores.reduce((a, b) => Math.min(a, b))) : "";
  const answer = byId("answer");
  if (delta.reasoning) answer.append(element("span", { className: "reasoning" }, delta.reasoning));
  if (delta.content) answer.append(element("span", { className }, delta.content));
  for (const { function: called } of delta.tool_calls ?? []) {
    if (called.name) answer.append(answer.hasChildNodes() ? "\n" : "", element("b", {}, called.name), " ");
    if (called.arguments) answer.append(called.arguments);
  }
}

export function showEnding({ closure, trace, confidence, overruled }) {
  if (closure) showClosure(closure);
  if (trace) showTrace(trace);
  if (confidence?.length) showConfidence(confidence, overruled ?? []);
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

function showTrace({ prompt, tokens, steers }) {
  // The trace's colours are exact. Those of the stream were for whole chunks.
  for (const span of byId("answer").querySelectorAll("span:not(.reasoning)")) span.className = "";
  traced = tokens;
  const spans = document.createDocumentFragment();
  tokens.forEach((token, index) => {
    const free = ["chosen", "drafted"].includes(token.origin) && token.probability !== null;
    const classes = ["token", token.origin, free && grade(token.probability), token.taken_back && "taken-back"];
    const span = element("span", { className: classes.filter(Boolean).join(" "), role: "option", tabIndex: -1 });
    span.append(token.text.replaceAll("\n", "↵\n") || "∎");
    span.dataset.index = index;
    spans.append(span);
  });
  byId("tokens").replaceChildren(spans);
  byId("tokens-part").hidden = !tokens.length;
  if (tokens.length) select(leastSure(tokens));

  byId("steers").replaceChildren(
    ...steers.map(({ at, reason, detail }) => element("li", {}, `After token ${at}, `, code(reason), `: ${detail}`)),
  );
  byId("steers-part").hidden = !steers.length;
  byId("rendered").textContent = prompt;
  byId("rendered-part").hidden = false;
}

function leastSure(tokens) {
  const doubt = (token) => (token.origin === "chosen" && token.pointer !== null ? 1 - token.probability : 0);
  return tokens.reduce((best, token, index) => (doubt(token) > doubt(tokens[best]) ? index : best), 0);
}

function select(index) {
  const spans = byId("tokens").children;
  if (spans[selected]) Object.assign(spans[selected], { tabIndex: -1, ariaSelected: "false" });
  selected = Math.max(0, Math.min(index, spans.length - 1));
  Object.assign(spans[selected], { tabIndex: 0, ariaSelected: "true" });

  const { text, origin, probability, taken_back, pointer, alternatives } = traced[selected];
  byId("inspector").replaceChildren(
    paragraph(
      code(JSON.stringify(text)),
      ...(pointer === null ? [] : [" in ", place(pointer)]),
      `. ${ORIGINS[origin]}`,
      probability === null ? "" : ` Its probability was ${percent(probability)}.`,
      taken_back ? " It was taken back." : "",
    ),
    element("p", { className: "note" }, alternatives.length ? "The model's own favourites, before any mask:" : ""),
    shares(alternatives.map((other) => [code(JSON.stringify(other.text)), other.probability, ""])),
  );
  return spans[selected];
}

function showConfidence(fields, overruled) {
  const remark = ({ pointer, alternatives }) =>
    [
      ...alternatives.slice(0, 3).map((other) => `${JSON.stringify(other.value)} (${percent(other.probability)})`),
      ...(overruled.includes(pointer) ? ["the mask overruled the model"] : []),
    ].join(", ");
  byId("confidence").replaceChildren(shares(fields.map((field) => [place(field.pointer), field.probability, remark(field)])));
  byId("confidence-part").hidden = false;
}

function shares(rows) {
  const row = ([name, probability, remark]) =>
    element(
      "tr",
      {},
      element("th", { scope: "row" }, name),
      element("td", { className: "note" }, remark),
      element("td", { className: "share" }, percent(probability)),
      element("td", { className: "bar" }, element("meter", { value: probability, ariaHidden: "true" })),
    );
  return element("table", {}, ...rows.map(row));
}

for (const type of ["pointerover", "focusin"]) {
  byId("tokens").addEventListener(type, ({ target }) => target.dataset.index && select(Number(target.dataset.index)));
}
byId("tokens").addEventListener("keydown", (event) => {
  if (!(event.key in STEPS)) return;
  event.preventDefault();
  select(selected + STEPS[event.key]).focus();
});
