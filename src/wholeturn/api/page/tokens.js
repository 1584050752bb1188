// The trace of a turn: each token by where it came from, and what else the model had in mind there.
import { byId, code, element, grade, paragraph, percent, place, share, table } from "./dom.js";

const ORIGINS = {
  chosen: "The model chose this token.",
  drafted: "This token was guessed ahead, and the model agreed.",
  forced: "The grammar allowed nothing else here.",
  written: "wholeturn wrote this token, to keep the answer valid.",
};
const STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity };

let traced = [];
let selected = 0;
let pinned = false; // by a click or a key, after which the pointer no longer selects what it passes over

export function showTrace({ prompt, tokens, steers }) {
  [traced, pinned] = [tokens, false];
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
  const doubt = ({ origin, pointer, probability }) => (origin === "chosen" && pointer !== null ? 1 - (probability ?? 1) : 0);
  return tokens.reduce((best, token, index) => (doubt(token) > doubt(tokens[best]) ? index : best), 0);
}

function select(index) {
  const spans = byId("tokens").children;
  if (spans[selected]) Object.assign(spans[selected], { tabIndex: -1, ariaSelected: "false" });
  selected = Math.max(0, Math.min(index, spans.length - 1));
  Object.assign(spans[selected], { tabIndex: 0, ariaSelected: "true" });

  const { text, origin, probability, taken_back, pointer, alternatives } = traced[selected];
  const rows = alternatives.map((other) => [[code(JSON.stringify(other.text))], share(other.probability)]);
  byId("inspector").replaceChildren(
    paragraph(
      code(JSON.stringify(text)),
      ...(pointer === null ? [] : [" in ", place(pointer)]),
      `. ${ORIGINS[origin]}`,
      probability === null ? "" : ` Its probability was ${percent(probability)}.`,
      taken_back ? " It was taken back." : "",
    ),
    rows.length ? table(["The model's favourites, before any mask", "Probability"], rows) : "",
  );
  return spans[selected];
}

byId("tokens").addEventListener("pointerover", ({ target }) => {
  if (target.dataset.index && !pinned) select(Number(target.dataset.index));
});
byId("tokens").addEventListener("focusin", ({ target }) => {
  if (!target.dataset.index) return;
  pinned = true;
  select(Number(target.dataset.index));
});
byId("tokens").addEventListener("keydown", (event) => {
  if (event.key === "Escape") pinned = false;
  if (!Object.hasOwn(STEPS, event.key)) return;
  event.preventDefault();
  select(selected + STEPS[event.key]).focus();
});
