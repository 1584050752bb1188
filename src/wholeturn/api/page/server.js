import { Digits, spell } from "./json.js";

// Paths are relative, so that the page also works under a proxy's prefix.
export const root = new URL("..", document.baseURI).href;

// An error of the server's, with its `code` and other fields.
const refusal = (fields) => Object.assign(new Error(), fields);

// A number that the model wrote may be too long for JavaScript.
const exact = (key, value, context) =>
  typeof value === "number" && ["value", "meant"].includes(key) && context ? new Digits(context.source) : value;

export async function call(path, { key, body, signal }) {
  if (/[^ -~]/.test(key)) {
    throw refusal({ code: "invalid_api_key", message: "This API key holds a character that no key can have." });
  }
  const response = await fetch(root + path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: body && spell(body),
    signal,
  }).catch(() => {
    throw new Error(`The server at ${root} does not answer. Check that it is running, and try again.`);
  });
  if (response.ok) return response;
  const told = await response.json().catch(() => ({}));
  throw refusal(told.error ?? { message: `The server answered with status ${response.status}.` });
}

export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece; !(piece = await reader.read().catch(() => ({ done: true }))).done; ) {
    const lines = (unread + piece.value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length), exact);
      if (chunk.error) throw refusal(chunk.error);
      yield chunk;
    }
  }
  throw new Error("The connection to the server was lost before the answer ended.");
}
