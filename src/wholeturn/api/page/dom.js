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
