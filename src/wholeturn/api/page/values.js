// Each value of an answer: how sure the model was of it, and where it stands in the conversation.
import { byId, code, element, percent, place, share, table } from "./dom.js";
import { spell, valueAt } from "./json.js";

const SHOWN_CHARS = 80;
const shortened = (text) => (text.length > SHOWN_CHARS ? `${text.slice(0, SHOWN_CHARS)}…` : text);

export function showValues(answer, confidence, sources) {
  const scores = new Map(confidence.map((field) => [field.pointer, field]));
  const places = new Map(sources.map((source) => [source.pointer, source.message]));
  const row = (pointer) => {
    const value = valueAt(answer, pointer);
    const { probability, alternatives = [] } = scores.get(pointer) ?? {};
    const others = alternatives.slice(0, 3).map((other) => `${spell(other.value)} (${percent(other.probability)})`);
    return [
      [place(pointer)],
      [
        value === undefined ? "" : code(shortened(spell(value))),
        element("div", { className: "note" }, others.length ? `or ${others.join(", ")}` : ""),
      ],
      probability === undefined ? [] : share(probability),
      [!places.has(pointer) ? "" : places.get(pointer) === null ? element("b", { className: "refused" }, "no") : "yes"],
    ];
  };
  const all = [...new Set([...scores.keys(), ...places.keys()])];
  const containers = new Set(all.filter(Boolean).map((pointer) => pointer.slice(0, pointer.lastIndexOf("/"))));
  const pointers = all.filter((pointer) => !containers.has(pointer));
  byId("confidence").replaceChildren(table(["Field", "Value", "Confidence", "In prompt"], pointers.map(row)));
  byId("confidence-part").hidden = !pointers.length;
}

export function showSources(sources, messages) {
  const texts = messages.map(({ content }, index) => marked(content, sources.filter(({ message }) => message === index)));
  byId("sources").replaceChildren(...texts.filter(Boolean));
  byId("sources-part").hidden = !texts.some(Boolean);
}

function marked(content, sources) {
  if (!sources.length) return null;
  // The server counts in code points, and an image as one.
  const chars = [...(typeof content === "string" ? content : content.map(({ text }) => text ?? "▣").join(""))];
  const edges = [...new Set([0, ...sources.flatMap(({ start, end }) => [start, end]), chars.length])];
  edges.sort((a, b) => a - b);
  const pieces = edges.slice(1).flatMap((to, n) => {
    const text = chars.slice(edges[n], to).join("");
    const pointers = sources.filter(({ end }) => end === to).map(({ pointer }) => pointer);
    const ending = pointers.length ? [element("sup", {}, pointers.join(", "))] : [];
    return sources.some(({ start, end }) => start < to && to <= end) ? [element("mark", {}, text), ...ending] : text;
  });
  return element("pre", { tabIndex: 0 }, ...pieces);
}
