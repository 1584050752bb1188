"""Real weights on answers that a narrow grammar would change, and on whether to show the schema.

    python -m benchmarks.fidelity.copying --model MODEL [--only ROW ...]

Each row is ten greedy requests, sent with the schema hidden and again with it shown.
"""

import argparse
import json
import random
import shlex
from concurrent.futures import ThreadPoolExecutor

import httpx

from benchmarks.speed import servers
from benchmarks.speed.workloads import RECORD_FIELDS, RECORD_INSTRUCTION, TEXTS, object_schema, person

STRING = {"type": "string"}
TOWNS = ["Montréal", "Zürich", "Málaga", "São Paulo", "Köln", "Québec", "Bogotá", "Malmö", "Orléans", "León"]
WORDS = ["red", "oak", "tall", "fir", "blue", "stone", "river", "lamp", "north", "glass"]
DESCRIBED = {
    "a": ("string", "The city where the person lives", "city"),
    "b": ("integer", "The year in which the person joined the company", "start_year"),
    "c": ("string", "The person's email address", "email"),
    "d": ("integer", "The person's age", "age"),
}


def copied(value, schema, **spelling):
    return f"Copy this JSON exactly, and write nothing else:\n{json.dumps(value, **spelling)}", schema, value


def phone_first(n, rng):
    who = person(rng)
    meant = {"name": who["name"], "phone": f"555-01{rng.randint(10, 99)}", "email": who["email"]}
    schema = {
        "type": "object",
        "properties": dict.fromkeys(("name", "email", "phone"), STRING),
        "required": ["name"],
    }
    return "Extract the contact as JSON: {name}, phone {phone}, email {email}".format(**meant), schema, meant


def escapes(n, rng):
    return copied({"city": TOWNS[n % len(TOWNS)]}, object_schema({"city": "string"}))


def exponent(n, rng):
    schema = object_schema({"rate": "number"}) | {"properties": {"rate": {"type": "number", "minimum": 0}}}
    return copied({"rate": float(f"{1 + n % 9}e-0{5 + n % 3}")}, schema)


def indented(n, rng):
    schema = object_schema({"name": "string", "tags": "array"})
    schema["properties"]["tags"]["items"] = STRING
    return copied({"name": rng.choice(WORDS), "tags": rng.sample(WORDS, 2)}, schema, indent=2)


def _about(rng):
    who = person(rng)
    return who, rng.choice(TEXTS).format(**who)


def keys_told(n, rng):
    who, text = _about(rng)
    return f"{RECORD_INSTRUCTION}\n\n{text}", object_schema(RECORD_FIELDS), who


def keys_untold(n, rng):
    """Open to other keys, as a Pydantic model's schema is."""
    who, text = _about(rng)
    return (
        f"Extract the person from this text.\n\n{text}",
        object_schema(RECORD_FIELDS) | {"additionalProperties": True},
        who,
    )


def described(n, rng):
    who, text = _about(rng)
    properties = {key: {"type": kind, "description": words} for key, (kind, words, _) in DESCRIBED.items()}
    schema = object_schema(dict.fromkeys(DESCRIBED, "")) | {"properties": properties}
    return (
        f"Extract the person from this text.\n\n{text}",
        schema,
        {key: who[f] for key, (_, _, f) in DESCRIBED.items()},
    )


ROWS = {
    row.__name__: row for row in (phone_first, escapes, exponent, indented, keys_told, keys_untold, described)
}


def fields_right(http, task, extra):
    prompt, schema, meant = task
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
    }
    reply = http.post("/v1/chat/completions", json=body | {"temperature": 0, "max_tokens": 160} | extra)
    got = json.loads(reply.raise_for_status().json()["choices"][0]["message"]["content"])
    return [got.get(key) == value for key, value in meant.items()], got


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--flags", default="", help="more flags for wholeturn serve")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    args = parser.parse_args()
    with (
        servers.wholeturn(args.model, *shlex.split(args.flags)) as server,
        httpx.Client(base_url=server.url, timeout=1800) as http,
        ThreadPoolExecutor(10) as pool,
    ):
        for name in args.only:
            tasks = [ROWS[name](n, random.Random(n)) for n in range(10)]
            for shown in (False, True):
                results = list(pool.map(fields_right, [http] * 10, tasks, [{"show_schema": shown}] * 10))
                fields = [right for rights, _ in results for right in rights]
                miss = next((f", such as {got}" for rights, got in results if not all(rights)), "")
                whole, way = sum(all(rights) for rights, _ in results), "shown " if shown else "hidden"
                counts = f"{whole} of 10 right, {sum(fields)} of {len(fields)} fields"
                print(f"{name:12} schema {way}: {counts}{miss[:150]}", flush=True)


if __name__ == "__main__":
    main()
