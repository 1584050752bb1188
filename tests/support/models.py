"""Real vocabularies, and stand-ins for the families whose own cannot be downloaded here.

A stand-in is SmolLM2's byte-level BPE with a family's markers added as single tokens, and logits
wider than the tokenizer. So tokens straddle delimiters and split characters, as real ones do.
"""

import atexit
import json
import shutil
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import tokenizers

from wholeturn.core.source import ModelSource
from wholeturn.formats.catalog import families
from wholeturn.formats.layout import Layout
from wholeturn.grammar.guide import Compiler
from wholeturn.model.files import model_folder
from wholeturn.model.loading import load_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PADDING = 40
# Markers that are ordinary text in the real vocabularies too.
_NEVER_TOKENS = ("</parameter>", "DSML", "<function=", "<invoke name=")


@cache
def smollm2():
    return load_model(ModelSource(SMOLLM2))


@cache
def smolvlm():
    return load_model(ModelSource(SMOLVLM))


@cache
def compiler_for(model):
    return Compiler(model.vocabulary, 64 if model.vocabulary.size > 1000 else 1024)


def marker_tokens(format):
    return [marker for marker in format.markers if not any(text in marker for text in _NEVER_TOKENS)]


@cache
def stand_in(family, markers_have_ids=True, base=None):
    """A model for turns. It has no template: see `stand_in_folder` for one that renders prompts."""
    base, format = base or smollm2(), families()[family]
    words = base.vocabulary
    ends = format.end or ("<|im_end|>",)
    added = [
        s for s in (*ends, *(marker_tokens(format) if markers_have_ids else ())) if s not in words.control
    ]
    control = dict(words.control) | {spelling: len(words.token_bytes) + n for n, spelling in enumerate(added)}
    end_ids = tuple(control[spelling] for spelling in ends)
    vocabulary = replace(
        words,
        token_bytes=words.token_bytes + [spelling.encode() for spelling in added],
        control=control,
        special=words.special | set(end_ids),
        size=len(words.token_bytes) + len(added) + PADDING,
    )
    tokenizer = type("StandIn", (), {"vocabulary": vocabulary})()
    return replace(base, tokenizer=tokenizer, prompts=None, layout=Layout(format, control), end_ids=end_ids)


def stand_in_folder(folder: Path, family, template, special=()):
    """A model's small files. Role and end tokens are flagged special, and markers are not."""
    format = families()[family]
    backend = tokenizers.Tokenizer.from_file(str(model_folder(ModelSource(SMOLLM2)) / "tokenizer.json"))
    backend.add_special_tokens([*format.end, *special])
    markers = marker_tokens(format) if family != "generic" else []
    backend.add_tokens([tokenizers.AddedToken(marker, normalized=False) for marker in markers])
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    end = format.end[-1] if format.end else "<|im_end|>"
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": end, "bos_token": "<|endoftext|>"})
    )
    (folder / "config.json").write_text(json.dumps({"vocab_size": backend.get_vocab_size() + PADDING}))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder


def mistral_folder(folder: Path, version, sees=False):
    """A model folder with one of mistral-common's own files: "spm", or Tekken at a version from 3 to 15.

    No Tekken file after v3 is on PyPI, so later ones are v3's ranks with their control tokens added.
    """
    import mistral_common
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    data = Path(mistral_common.__file__).with_name("data")
    folder.mkdir(parents=True, exist_ok=True)
    if version == "spm":
        shutil.copy(next(data.glob("*.model.v3")), folder / "tokenizer.model.v3")
        return folder
    tekken = json.loads((data / "tekken_240911.json").read_bytes())
    if sees:
        (folder / "params.json").write_text(json.dumps({"vision_encoder": {"patch_size": 16}}))
    else:
        tekken.pop("image", None)
    tekken["config"]["version"] = f"v{version}"
    if version > 3:
        names = [
            str(getattr(t["token_str"], "value", t["token_str"]))
            for t in Tekkenizer.DEPRECATED_SPECIAL_TOKENS
        ]
        names += [f"<SPECIAL_{rank}>" for rank in range(len(names), 32)] + ["[ARGS]", "[CALL_ID]"]
        names += ["[THINK]", "[/THINK]", "[MODEL_SETTINGS]", "[/MODEL_SETTINGS]"] if version >= 13 else []
        tekken["special_tokens"] = [
            {"rank": n, "token_str": s, "is_control": True} for n, s in enumerate(names)
        ]
    if version >= 15:
        effort = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}
        tekken["model_settings_builder"] = {"reasoning_effort": effort}
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return folder


@cache
def mistral(version):
    folder = Path(tempfile.mkdtemp(prefix="wholeturn-test-"))
    atexit.register(shutil.rmtree, folder)
    return load_model(ModelSource(str(mistral_folder(folder, version))))
