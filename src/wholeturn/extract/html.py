"""The text that a browser shows of an HTML page, with what its forms hold."""

import re
from typing import Any

from inscriptis import get_text
from inscriptis.css_profiles import CSS_PROFILES
from inscriptis.html_properties import Display
from inscriptis.model.config import ParserConfig
from inscriptis.model.html_element import HtmlElement
from inscriptis.model.tag import CustomHtmlTagHandlerMapping

# inscriptis would run these into their neighbours, so that 100 struck out for 80 would read 10080.
_STYLES = {
    "sup": HtmlElement(prefix="^"),
    **{tag: HtmlElement(prefix="~~", suffix="~~") for tag in ("del", "s", "strike")},
    **{tag: HtmlElement(prefix=" ", suffix=" ") for tag in ("button", "label", "option", "textarea")},
    **{tag: HtmlElement(display=Display.block) for tag in ("dt", "dd", "legend", "summary")},
    "template": HtmlElement(display=Display.none),
}


def visible_text(markup: str) -> str:
    handlers = CustomHtmlTagHandlerMapping({"input": _input, "option": _option}, {})
    config = ParserConfig(
        CSS_PROFILES["strict"] | _STYLES, table_cell_separator=" | ", custom_html_tag_handler_mapping=handlers
    )
    return re.sub(r"(?m)^[ |]+$| +$| (?= )", "", get_text(markup, config))  # tables are padded to line up


def _input(state: Any, attributes: dict[str, str]) -> None:
    kind = attributes.get("type", "").lower()
    if kind in ("checkbox", "radio"):
        state.tags[-1].write(" [x] " if "checked" in attributes else " [ ] ")
    elif kind not in ("hidden", "password"):
        state.tags[-1].write(f" {attributes.get('value', '')} ")


def _option(state: Any, attributes: dict[str, str]) -> None:
    if "selected" not in attributes:
        state.tags[-1].display = Display.none
