// The form's request as code to copy. The key is never written: it comes from the environment.
import { byId } from "./dom.js";
import { spell } from "./json.js";

const KNOWN_TO_THE_SDK = ["model", "messages", "response_format", "tools", "tool_choice", "max_tokens", "temperature"];

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function asCurl(root, body, needsKey) {
  return [
    `curl ${shellWord(`${root}v1/chat/completions`)} \\`,
    ...(needsKey ? ['  -H "Authorization: Bearer $VLLM_API_KEY" \\'] : []),
    "  -H 'Content-Type: application/json' -d @- <<'END'",
    spell(body),
    "END",
  ].join("\n");
}

export function asPython(root, body, needsKey) {
  const fields = Object.entries(body);
  const known = fields.filter(([name]) => KNOWN_TO_THE_SDK.includes(name));
  const ours = Object.fromEntries(fields.filter(([name]) => !KNOWN_TO_THE_SDK.includes(name)));
  const key = needsKey ? 'os.environ["VLLM_API_KEY"]' : '"none"';
  return [
    ...(needsKey ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${spell(`${root}v1`)}, api_key=${key})`,
    "answer = client.chat.completions.create(",
    ...[...known, ["extra_body", ours]].map(([name, value]) => `    ${name}=${spell(value, true, "    ")},`),
    ")",
    "print(answer.choices[0].to_json())",
  ].join("\n");
}

// The clipboard's newer interface is missing on a page that is served over plain HTTP from another machine.
for (const button of document.querySelectorAll("[data-copies]")) {
  button.addEventListener("click", () => {
    getSelection().selectAllChildren(byId(button.dataset.copies));
    button.textContent = document.execCommand("copy") ? "Copied" : "Now press Ctrl+C";
  });
  button.addEventListener("blur", () => (button.textContent = "Copy"));
}
