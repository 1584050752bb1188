"""The patterns that cut text into words before it is tokenised, for files that only name them.

An unknown name gets the commonest. That still spells any text exactly, and the engine's handshake warns if
llama-server cuts otherwise.
"""

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_KIMI_UPPER, _KIMI_LOWER = (rf"[{letters[1:-1]}&&[^\p{{Han}}]]" for letters in (_UPPER, _LOWER))
KIMI_SPLIT = (
    rf"\p{{Han}}+|{_LEAD}{_KIMI_UPPER}*{_KIMI_LOWER}+{_SUFFIX}?|{_LEAD}{_KIMI_UPPER}+{_KIMI_LOWER}*{_SUFFIX}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"
)
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: int, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(digits: int, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


_DEEPSEEK = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_BLANKS}",
]
_PATTERNS = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat mellum": [_GPT2],
    "starcoder refact command-r smollm codeshell exaone minerva-7b mellum2": [r"\p{N}", _GPT2],
    "default": [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"],
    "falcon": [r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"],
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open megrez grok-2 bailingmoe bailingmoe2": [_words(1)],
    "qwen35": [_words(1, r"\p{L}\p{M}")],
    "tekken pixtral": [_cased_words(1)],
    "gpt-4o llama4 minimax-m2": [_cased_words(3, f"{_SUFFIX}?")],
    "deepseek-v3 hunyuan-dense joyai-llm": _DEEPSEEK,
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}"],
    "kimi-k2": [KIMI_SPLIT],
}
# In these, a word that is a token is that token, whatever the merges would make of it.
_WHOLE_WORDS = "llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2 tekken pixtral glm4 glm5"


def patterns(name: str) -> list[str]:
    return next((found for names, found in _PATTERNS.items() if name in names.split()), [_words(3)])


def keeps_whole_words(name: str) -> bool:
    return name in _WHOLE_WORDS.split()
