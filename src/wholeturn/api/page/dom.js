export const byId = (id) => document.getElementById(id);

// Children that are strings become text nodes, so a model's words are never read as markup.
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const code = (text) => element("code", {}, text);
export const paragraph = (...children) => element("p", {}, ...children);
export const list = (items) => element("ul", {}, ...items.map((parts) => element("li", {}, ...parts)));
export const place = (pointer) => (pointer === "" ? "the whole value" : code(pointer));
export const percent = (probability) => `${(probability * 100).toFixed(1)}%`;
export const grade = (probability) => (probability >= 0.9 ? "sure" : probability >= 0.5 ? "unsure" : "doubtful");
export const share = (probability) => [percent(probability), element("meter", { value: probability, ariaHidden: "true" })];

export function labelled(id, label, properties) {
  return [element("label", { htmlFor: id }, label), element("textarea", { id, rows: 2, ...properties })];
}

// Each cell is a list of children. The first of a row names it.
export function table(headings, rows) {
  const head = element("tr", {}, ...headings.map((text) => element("th", { scope: "col" }, text)));
  const row = ([name, ...cells]) =>
    element("tr", {}, element("th", { scope: "row" }, ...name), ...cells.map((cell) => element("td", {}, ...cell)));
  return element("table", {}, element("thead", {}, head), element("tbody", {}, ...rows.map(row)));
}
