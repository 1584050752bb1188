"""Each engine's verdicts on one schema's instances. A verdict is None for a schema that it refuses.

An instance is spelled as `json.dumps` spells it, and counts as accepted only if it could be delivered:
for wholeturn, if both the grammar and the validator pass it.
"""

import json
from functools import cache


def spelled(test):
    return json.dumps(test["data"], ensure_ascii=False)


def wholeturn(row):
    from wholeturn.constraints import admit
    from wholeturn.constraints.matching import allows, byte_matcher
    from wholeturn.core.errors import RequestError
    from wholeturn.core.limits import Limits
    from wholeturn.core.request import Constraint

    try:
        checker = admit(Constraint("json", row["schema"]), Limits())
    except RequestError:
        return {"accepted": None}
    matcher = byte_matcher(checker.grammar)
    return {
        "accepted": [allows(matcher, text) and checker.accepts(text) for text in map(spelled, row["tests"])],
        "suffix": checker.suffix("", shortest=True) is not None,
        "exact": checker.exact,
    }


def llguidance(row):
    from wholeturn.constraints.matching import allows, byte_matcher

    matcher = byte_matcher({"json_schema": row["schema"]})
    return {"accepted": None if matcher.is_error() else [allows(matcher, spelled(t)) for t in row["tests"]]}


@cache
def _xgrammar_compiler():
    import xgrammar

    words = xgrammar.TokenizerInfo([*(bytes([byte]) for byte in range(256)), b"<end>"], stop_token_ids=[256])
    return xgrammar.GrammarCompiler(words, max_threads=1, cache_enabled=False)


def xgrammar(row):
    from xgrammar import GrammarMatcher

    def accepts(text):
        matcher = GrammarMatcher(grammar)
        return matcher.accept_string(text.encode(errors="surrogatepass")) and matcher.accept_token(256)

    try:
        grammar = _xgrammar_compiler().compile_json_schema(json.dumps(row["schema"]), strict_mode=False)
    except (RuntimeError, ValueError):
        return {"accepted": None}
    return {"accepted": [accepts(spelled(test)) for test in row["tests"]]}
