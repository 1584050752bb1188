"""Runs cases of the form "the model means to write this, so the caller must get that".

    python -m tests.meant FILE [-k REGEX]

FILE has a JSON object a line. Each goes through the HTTP app, a real template and the real masks, whole
and streamed. A case has `family`, `request`, `model_writes` and `expect`, and may have `template` and
`then_writes` (what the model says if it is resumed). `expect` may hold `content`, `reasoning`, `calls`,
`finish_reason`, `prompt_has` (texts, in order) and `unmasked` (no token may be refused).
"""

import argparse
import asyncio
import json
import logging
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import httpx

from tests.support.chats import chat
from tests.support.models import compiler_for, mistral, smollm2, stand_in_folder
from tests.support.scripted import Script, ScriptedEngine, _begin, scripted_service, tokens_of
from wholeturn.api import create_app
from wholeturn.core.source import ModelSource
from wholeturn.grammar.guide import allowed_tokens
from wholeturn.model.loading import load_model
from wholeturn.schema.complete.partial import identity

TEMPLATES = Path(__file__).resolve().parents[2] / "shared" / "formats" / "templates"
TEMPLATE_OF = {
    "deepseek_v3": "deepseek-v3-0324",
    "deepseek_v31": "deepseek-v3.1",
    "deepseek_v32": "deepseek-v3.2",
    "deepseek_v4": "deepseek-v4",
    "deepseek_v41": "deepseek-v4.1",
    "gemma4": "gemma-4",
    "generic": "smollm2",
    "glm45": "glm-4.6",
    "glm47": "glm-5.2",
    "harmony": "gpt-oss",
    "hermes": "qwen3",
    "kimi_k2": "kimi-k2",
    "llama3_json": "llama-3.3",
    "minimax_m2": "minimax-m2",
    "mistral_v3": "mistral-v3-nemo",
    "mistral_v11": "mistral-v11",
    "mistral_v13": "tekken13",
    "pythonic": "llama-4-pythonic",
    "qwen3_xml": "qwen3-coder",
}


def model_for(folder, family, template):
    if template == "smollm2":
        return smollm2()
    if version := re.fullmatch(r"tekken(\d+)", template):
        return mistral(int(version[1]))
    source = (TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8")
    return load_model(ModelSource(str(stand_in_folder(Path(folder), family, source)), format=family))


class MeaningEngine(ScriptedEngine):
    """Writes a case's turn. Like a real model, it gets past a mask by respacing or by its only token."""

    case = None
    refused = None  # what was left to write when a mask first refused it

    def generate(self, job):
        if not job.generated:
            self.refused = None
            then = self.case.get("then_writes")
            self.script = Script(self._as_masks_allow(job), then=Script(then) if then else None)
        return super().generate(job)

    def _as_masks_allow(self, job):
        guide = compiler_for(self.model).guide(job.rules)
        left = self._write(guide, self.case["model_writes"])
        while left and not guide.ended:
            self.refused = self.refused or left
            only = allowed_tokens(guide.mask()).tolist()
            detours = [blank + left.lstrip() for blank in ("", " ", "\n")]
            detours += (
                [self._spell(only) + left] if len(only) == 1 and only[0] not in self.model.end_ids else []
            )
            way = next(
                (text for text in detours if len(self._write(guide.fork(), text)) < len(left.lstrip())), None
            )
            if way is None:
                break
            left = self._write(guide, way)
        return self._spell(guide.tokens) + left

    def _write(self, guide, text):
        """Advance through as much of the text as the masks allow, and return the rest."""
        wanted = tokens_of(self.model, text)
        while wanted and not guide.ended:
            after = list(wanted)
            if (token := _begin(after, guide.mask(), self.model.vocabulary)) is None:
                break
            guide.advance(token)
            wanted = after
        return self._spell(wanted)

    def _spell(self, tokens):
        return self.model.vocabulary.spell(tokens).decode(errors="replace")


def _comparable(text, as_json):
    try:
        return identity(json.loads(text)) if as_json else text.strip()
    except ValueError:
        return text.strip()


def differences(case, answer, engine):
    expect, as_json = case["expect"], bool(case["request"].get("response_format"))
    if answer.error:
        yield f"status {answer.status}: {answer.error}"
        return
    if "content" in expect and _comparable(answer.content, as_json) != _comparable(
        expect["content"], as_json
    ):
        yield f"content {answer.content!r}"
    if "reasoning" in expect and answer.reasoning.strip() != expect["reasoning"].strip():
        yield f"reasoning {answer.reasoning!r}"
    calls = [{"name": name, "arguments": arguments} for name, arguments in answer.calls]
    if identity(calls) != identity(expect.get("calls", calls)):
        yield f"calls {answer.calls!r}"
    if answer.finish != expect.get("finish_reason", answer.finish):
        yield f"finish_reason {answer.finish}"
    if expect.get("unmasked") and engine.refused:
        yield f"a mask refused {engine.refused[:40]!r}"
    prompt, at = engine.model.vocabulary.spell(engine.jobs[0].prompt).decode(errors="replace"), 0
    for text in expect.get("prompt_has", ()):
        if (found := prompt.find(text, at)) < 0:
            yield f"the prompt lacks {text!r}, or has it too early"
        at = max(found + len(text), at) if found >= 0 else at


async def run(cases):
    """Yields each case with what is wrong with it."""
    groups = defaultdict(list)
    for case in cases:
        groups[case["family"], case.get("template") or TEMPLATE_OF[case["family"]]].append(case)
    for (family, template), group in groups.items():
        with tempfile.TemporaryDirectory() as folder:
            engine = MeaningEngine(model_for(folder, family, template), Script())
            async with (
                scripted_service(model=engine.model, engine=engine) as service,
                httpx.AsyncClient(
                    transport=httpx.ASGITransport(create_app(service)), base_url="http://127.0.0.1"
                ) as http,
            ):
                for engine.case in group:
                    wrong = []
                    for stream in (False, True):
                        engine.jobs.clear()
                        answer = await chat(
                            http, **{"max_tokens": 400} | engine.case["request"] | {"stream": stream}
                        )
                        way = "streamed" if stream else "whole"
                        wrong += [f"{way}: {each}" for each in differences(engine.case, answer, engine)]
                    yield engine.case, wrong
        compiler_for.cache_clear()


def read_cases(file):
    return [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("-k", default="", help="run only the cases whose id matches")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    cases, passed = [case for case in read_cases(args.file) if re.search(args.k, case["id"])], 0
    async for case, wrong in run(cases):
        passed += not wrong
        print("FAIL" if wrong else "pass", case["id"], *(f"\n    {line[:240]}" for line in wrong), flush=True)
    print(f"{passed} of {len(cases)} cases pass")
    return int(passed != len(cases))


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
