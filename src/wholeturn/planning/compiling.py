"""What a request's tools and constraint come to: a grammar, judges, and the shortest valid answer.

Compiling them runs llguidance and validators on the caller's input, so it belongs in a worker
that can be killed. It does not depend on the prompt, so it is made once and cached.
"""

from collections.abc import Callable
from dataclasses import dataclass

from wholeturn.constraints import JsonChecker, admit
from wholeturn.constraints.checker import Suffix
from wholeturn.core.errors import GenerationFault, RequestError
from wholeturn.core.job import MaskRules
from wholeturn.core.limits import Limits
from wholeturn.core.request import NamedTool, Tool, ToolCall
from wholeturn.formats.layout import Layout
from wholeturn.grammar.answer import Answer
from wholeturn.grammar.guide import Compiler, Guide
from wholeturn.grammar.turn import TurnGrammar, build_grammar
from wholeturn.model.loading import Model
from wholeturn.planning.tool_admission import ConstraintSpec, admit_offered, admit_tools

_TRIAL_MASKS = 4  # llguidance builds its lexer lazily, and some grammars fail only at their second token
_TRUSTED_NAME_CHARS = 1 << 14


@dataclass(frozen=True, slots=True)
class Shortest:
    """The shortest valid answer."""

    tool: str | None  # None: the answer is content
    suffix: Suffix
    tokens: tuple[int, ...]  # with its markup


@dataclass(frozen=True, slots=True)
class CompiledConstraint:
    """A request's tools and constraint, ready for any number of turns."""

    answer: Answer
    grammar: TurnGrammar | None = None  # None: free text, which needs no masks
    shortest: Shortest | None = None  # None: nothing is owed, or no valid answer was found
    left_out: tuple[tuple[str, str], ...] = ()  # tools that cannot be served, and why
    may_be_cut: bool = False  # a caller's own grammar: a fragment is delivered if it cannot be closed
    deferred: frozenset[str] = frozenset()  # tools that the grammar only names, until one is called


def compile_constraint(
    spec: ConstraintSpec,
    model: Model,
    compiler: Compiler,
    limits: Limits,
    admit_tool: Callable[[Tool, str, ConstraintSpec, Limits], JsonChecker] = admit_offered,
) -> CompiledConstraint:
    """Most of the cost of a list of tools is in `admit_tool`, so a caller may put a cache there."""
    layout = model.layout_for(spec.chat)
    padded = spec.chat and (bool(layout.reasoning_open) or model.vocabulary.adds_leading_space)
    tools, left_out = admit_tools(spec, limits, admit_tool)
    must_call = spec.tool_choice not in ("auto", "none")
    content = admit(spec.constraint, limits, spec.json_layout) if spec.constraint else None
    parallel = spec.parallel_calls and not isinstance(spec.tool_choice, NamedTool)
    answer = Answer(None if must_call else content, tools, must_call, parallel, padded)
    # Where a turn is a series of messages, even free text is held to their headers.
    if not (spec.tools or content or layout.text_closing):
        return CompiledConstraint(answer)
    shortest = _shortest(answer, layout, model)
    in_full = tools if spec.in_full is None else (*spec.in_full, shortest and shortest.tool)
    deferred = frozenset(tools).difference(in_full)
    if deferred and not content and deferred == tools.keys() and sum(map(len, tools)) < _TRUSTED_NAME_CHARS:
        # Of the caller's text, this grammar holds only plain names, so it needs no trial.
        return CompiledConstraint(
            answer, build_grammar(layout, answer, (), deferred), None, left_out, False, deferred
        )
    try:
        grammar, guide = _compile(layout, answer, deferred, model, compiler)
        guide.mask()
        for token in shortest.tokens[:_TRIAL_MASKS] if shortest else ():
            if guide.advance(token):
                guide.mask()
    except GenerationFault as fault:
        param = spec.constraint.param if spec.constraint else "tools"
        raise RequestError(f"{param} cannot be served: {fault}", param) from fault
    may_be_cut = spec.constraint is not None and spec.constraint.kind != "json"
    return CompiledConstraint(answer, grammar, shortest, left_out, may_be_cut, deferred)


def _compile(
    layout: Layout, answer: Answer, deferred: frozenset[str], model: Model, compiler: Compiler
) -> tuple[TurnGrammar, Guide]:
    """llguidance (1.7 to 1.9) holds 65,535 symbols. The tools past that are left to the validator."""
    kept = len(names := [name for name in answer.tools if name not in deferred])
    while True:
        grammar = build_grammar(layout, answer, frozenset(names[kept:]), deferred)
        try:
            return grammar, compiler.guide(MaskRules(model.end_ids, grammar.starting("undecided")))
        except GenerationFault as fault:
            if kept <= 1 or "symbols" not in fault.message:
                raise
            kept //= 2


def _shortest(answer: Answer, layout: Layout, model: Model) -> Shortest | None:
    def tokens(text: str) -> tuple[int, ...]:
        return tuple(layout.markers.encode(text, model.vocabulary.encode))

    if answer.content:
        suffix = answer.content.suffix("", shortest=True)
        return Shortest(None, suffix, tokens(layout.text_open.spell() + suffix.text)) if suffix else None
    calls = (
        Shortest(name, suffix, tokens(layout.spell_calls([ToolCall("", name, suffix.text)])))
        for name, tool in answer.tools.items()
        if answer.must_call and (suffix := tool.suffix("", shortest=True))
    )
    return min(calls, key=lambda call: len(call.tokens), default=None)
