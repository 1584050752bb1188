// The form's request as code to copy. The key is never written: it comes from the environment.
const KNOWN_TO_THE_SDK = ["model", "messages", "response_format", "tools", "tool_choice", "max_tokens", "temperature"];

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function asCurl(root, body, needsKey) {
  return [
    `curl ${shellWord(`${root}v1/chat/completions`)} \\`,
    ...(needsKey ? ['  -H "Authorization: Bearer $VLLM_API_KEY" \\'] : []),
    "  -H 'Content-Type: application/json' -d @- <<'END'",
    JSON.stringify(body, null, 2),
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
    `client = OpenAI(base_url=${literal(`${root}v1`)}, api_key=${key})`,
    "answer = client.chat.completions.create(",
    ...[...known, ["extra_body", ours]].map(([name, value]) => `    ${name}=${literal(value, "    ")},`),
    ")",
    "print(answer.choices[0].to_json())",
  ].join("\n");
}

function literal(value, indent = "") {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object" || JSON.isRawJSON?.(value)) return JSON.stringify(value);
  const inner = `${indent}    `;
  const [open, close, items] = Array.isArray(value)
    ? ["[", "]", value.map((item) => literal(item, inner))]
    : ["{", "}", Object.entries(value).map(([key, item]) => `${literal(key)}: ${literal(item, inner)}`)];
  const line = items.join(", ");
  if (line.length <= 60 && !line.includes("\n")) return open + line + close;
  return `${open}\n${items.map((item) => `${inner}${item},\n`).join("")}${indent}${close}`;
}
