"""Recursive grammars: where their lexemes are cut, and how they are closed."""

import pytest

from wholeturn.constraints import admit, gbnf
from wholeturn.core.limits import Limits
from wholeturn.core.request import Constraint


def test_blanks_may_hold_the_line_break_that_ends_a_line():
    source = r"""
    root ::= (term "=" term "\n")+
    term ::= [0-9]+ ws | "(" term ")" ws
    ws   ::= [ \n]*
    """
    checker = admit(Constraint("grammar", source), Limits())
    assert checker.accepts("1=(2)\n3 =4 \n\n") and not checker.accepts("1=2")
    assert checker.suffix("1=(2").text == ")\n"


def test_text_that_overruns_nothing_stays_one_lexeme():
    lark = gbnf.translate('root ::= "<a>" (text | root)* "</a>"\ntext ::= [^<]+').lark
    assert sum(line.startswith("T") for line in lark.splitlines()) == 3
    assert not any(line.startswith("r1") for line in lark.splitlines())


@pytest.mark.parametrize(
    ("source", "prefix", "ending"),
    [
        ('root ::= "<a>" ([^<]+ | root)* "</a>" | "<b>" root* "</b>"', "<a>x<b><a><a>y", "</a></a></b></a>"),
        ('start: "(" (TEXT | start)* ")"\nTEXT: /[^()]+/', "(a(b(c", ")))"),
    ],
)
def test_nested_free_text_is_closed(source, prefix, ending):
    assert admit(Constraint("grammar", source), Limits()).suffix(prefix).text == ending
