"""A model's format is its family's description, with what its own template and the operator's flags add."""

from collections.abc import Callable, Collection

from wholeturn.formats import catalog
from wholeturn.formats.description import NOTHING, Format, Reasoning
from wholeturn.formats.learning.arguments import NotLearned
from wholeturn.formats.learning.derive import Framing
from wholeturn.formats.learning.markup import Markup


def with_framing(
    format: Format, framing: Framing, has: Callable[[str], bool], ends: Collection[str]
) -> Format:
    """A family's members differ in whether they reason, and other models borrow its calls.

    `has` tells whether the model's template or vocabulary holds some markup, and `ends` are its end tokens.
    """
    is_messages = format.text_open != NOTHING
    same_frame = (is_messages or "text_open" not in framing.fields) and "trailer" not in framing.fields
    if same_frame and _reasons_as_its_family(format, framing, has):
        # With an end token that nothing else names, the model would write on past its turn.
        learned = set(framing.fields["end"])
        unknown = () if learned & {*format.end, *ends} else sorted(learned)
        return format.model_copy(update={"end": (*format.end, *unknown)})
    if is_messages:
        return format
    try:
        return framing.around(format)
    except NotLearned:
        return format.model_copy(update={"reasoning": None})


def with_flags(format: Format, reasoning_parser: str | None, template_decides: bool) -> Format:
    """`--reasoning-parser` supplies markup that the template does not show, and may name tags for answers."""
    if reasoning_parser is None:
        return format
    asked, own = catalog.named_reasoning(reasoning_parser), format.reasoning
    if not (own and (template_decides or any(_is_same(own, each) for each in asked))):
        own, markup = asked[0], Markup(())
        markers = (
            marker for spelling in own.open + own.close for marker in markup.tags(spelling) or [spelling]
        )
        update = {"reasoning": own, "markers": tuple(dict.fromkeys((*format.markers, *markers)))}
        format = format.model_copy(update=update)
    tag = catalog.reasoning_parsers().answer_tags.get(reasoning_parser)
    if tag is None or format.text_open != NOTHING:
        return format
    own = own.model_copy(update={"close": (*own.close, f"{own.close[0]}~<{tag}>")})
    return format.model_copy(update={"reasoning": own, "trailer": (f"</{tag}>",)})


def _reasons_as_its_family(format: Format, framing: Framing, has: Callable[[str], bool]) -> bool:
    own, shown = format.reasoning, framing.reasoning if framing.shown else None
    if own is None or (shown and shown.close not in own.close):
        return False
    return has(next(marker for marker in format.markers if marker in own.open[0])) or has(own.close[0])


def _is_same(one: Reasoning, other: Reasoning) -> bool:
    return one.open == other.open and one.close[0] == other.close[0]
