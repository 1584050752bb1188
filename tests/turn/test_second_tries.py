"""Which second tries are the same fact, for each kind of value. `test_facts.py` has the turn's part."""

import json

import pytest

from tests.turn.test_readings import DATE, INTEGER, MOMENT, NUMBER, STRING, pattern, record
from wholeturn.constraints import admit
from wholeturn.core.limits import Limits
from wholeturn.core.request import Constraint
from wholeturn.values.facts import may_replace, must_decline
from wholeturn.values.passages import Passages
from wholeturn.values.readings import respelling

TIME, DURATION = ({"type": "string", "format": name} for name in ("time", "duration"))
CURRENCY, SHARE = {"enum": ["EUR", "USD", "GBP"]}, {"type": "number", "maximum": 1}
ADDRESS = "1600 Pennsylvania Avenue NW, Washington, DC 20500"


def at_most(number):
    return {"type": "number", "maximum": number}


def short(chars):
    return {"type": "string", "maxLength": chars}


def one_of(*members):
    return {"enum": list(members)}


def misfit_of(key, schema, meant):
    checker = admit(Constraint("json", record(**{key: schema})), Limits())
    tracker = checker.track(lambda _: True, (), steered=False, insist=False)
    tracker.feed(json.dumps({key: meant}, ensure_ascii=False))
    return tracker.pause


@pytest.mark.parametrize(
    ("key", "schema", "says", "first", "stands", "bent"),
    [
        # Units
        ("mg", at_most(500), "Metformin 1 g", 1000, None, 500),
        ("mg", at_most(500), "Metformin 1 g", 1000, None, 1),
        ("cents", at_most(10000), "Charge $250.", 25000, None, 250),
        ("timeout", at_most(600), "Wait for one hour.", 3600, None, 600),
        ("share", SHARE, "It grew by 150%.", 1.5, None, 1),
        ("share", SHARE, "It grew by 15 per cent.", 15, 0.15, 0.5),
        ("progress", at_most(100), "We are at 150%.", 150, None, 1.5),
        ("amount", INTEGER, "Send 25 euros.", "25 euros", 25, 100),
        ("count", INTEGER, "12 bolts", "12 bolts", 12, 40),
        ("amount_cents", INTEGER, "Charge $12.50.", 12.5, 1250, 12),
        ("amount", INTEGER, "Charge $12.50.", 12.5, None, 1250),
        ("hours", at_most(24), "It takes 90 minutes.", 90, 1.5, 9),
        ("hours", at_most(24), "It takes 2 hours.", 120, 2, 12),
        ("durationMinutes", INTEGER, "It takes 2 hours.", "2 hours", 120, 2),
        ("km", NUMBER, "We ran 5 miles.", "5 miles", 8.05, 5),
        ("v", pattern(r"^\d+ g$"), "Add 500 mg.", "500 mg", None, "500 g"),
        ("v", pattern(r"^\$\d+\.\d\d$"), "It is $12.5.", "$12.5", "$12.50", "$1.25"),
        ("v", DURATION, "Wait 30 minutes.", "30 minutes", "PT30M", "PT20M"),
        ("order", INTEGER, "Where is ORD-4821?", "ORD-4821", 4821, 482),
        # Other languages
        ("v", at_most(100), "Überweise zweihundertfünfzig Euro.", 250, None, 100),
        ("v", at_most(100), "Envoie deux cent cinquante euros.", 250, None, 100),
        ("v", at_most(100), "２５０円を送って", 250, None, 100),
        ("v", at_most(100), "أرسل ٢٥٠", 250, None, 100),
        ("v", INTEGER, "Es kostet 1,5 Millionen.", "1,5 Millionen", 1500000, 15),
        (
            "v",
            short(6),
            "三楼的打印机从星期一开始就坏了",
            "三楼的打印机从星期一开始就坏了",
            "打印机坏了",
            None,
        ),
        # Dates and times
        ("v", DATE, "Due on 30 February 2025.", "2025-02-30", None, "2025-02-28"),
        ("v", DATE, "Due on 21/07/2024.", "2024-21-07", "2024-07-21", "2024-01-07"),
        ("v", DATE, "Due on 3 April.", "3 April", "2025-04-03", "2025-03-04"),
        ("v", pattern(r"^\d{4}-\d\d$"), "Since March 2025.", "March 2025", "2025-03", "2025-01"),
        ("v", TIME, "Call at 14:00 CET.", "14:00 CET", "14:00:00+01:00", "14:00:00Z"),
        (
            "v",
            MOMENT,
            "3 March 2025 2pm EST",
            "3 March 2025 2pm EST",
            "2025-03-03T14:00:00-05:00",
            "2025-03-03T14:00:00Z",
        ),
        # Identifiers, codes and names
        ("v", pattern(r"^[A-Z]{2}-\d{4}$"), "Part AB-1234C", "AB-1234C", None, "AB-1234"),
        ("v", pattern(r"^[A-Z]{2}-\d{4}[A-Z]$"), "Part AB-1234", "AB-1234", None, "AB-1234A"),
        ("v", pattern("^(EUR|USD)$"), "CHF 2450", "CHF", None, "EUR"),
        (
            "v",
            {"format": "uri"},
            "See example.com/a",
            "example.com/a",
            "https://example.com/a",
            "https://example.com",
        ),
        ("v", CURRENCY, "Total: 900 kronor", "SEK", None, "EUR"),
        ("v", CURRENCY, "Total: ¥8000", "JPY", None, "USD"),
        ("v", CURRENCY, "Total: 120 Swiss francs", "Swiss francs", None, "EUR"),
        ("v", CURRENCY, "Total: 12 dollars", "dollars", "USD", "EUR"),
        ("v", one_of("eur", "usd"), "Total: THB 90", "THB", None, "eur"),
        ("v", one_of("EUR", "USD", "other"), "CHF 2450", "CHF", "other", "EUR"),
        ("v", one_of("M", "XL"), "One shirt, size L", "L", None, "XL"),
        (
            "v",
            one_of("ann@example.com"),
            "Mail dave@example.com",
            "dave@example.com",
            None,
            "ann@example.com",
        ),
        ("v", one_of("Ann", "Bob"), "Recipient: Dave\nAmount: 20", "Dave", None, "Bob"),
        ("v", short(30), f"Ship to {ADDRESS}", ADDRESS, None, "1600 Pennsylvania Avenue NW"),
        # No value
        ("v", INTEGER, "Her name is Ada.", None, None, 18),
        ("v", INTEGER, "Ada is 41.", None, 41, 18),
        ("v", DATE, "No date is given.", "N/A", None, "2023-01-01"),
        ("v", STRING, "Her name is Ada.", None, "not known", None),
        ("v", pattern(r"^\d{5}$"), "Her name is Ada.", None, None, "12345"),
        # The model's own words
        (
            "v",
            short(20),
            "The printer is broken again",
            "The printer is broken again",
            "Printer broken",
            None,
        ),
        ("summary", short(12), "Printer Down Again", "Printer Down Again", "Printer down", None),
        ("sentiment", one_of("Good", "Bad"), "It was Wonderful.", "Wonderful", "Good", None),
    ],
)
def test_a_second_try_stands_only_if_it_is_the_same_fact(key, schema, says, first, stands, bent):
    misfit, passages = misfit_of(key, schema, first), Passages([says])
    assert stands is None or may_replace(misfit, stands, passages)
    assert bent is None or not may_replace(misfit, bent, passages)


@pytest.mark.parametrize(("key", "declined"), [("mood", False), ("colour", True)])
def test_a_word_that_the_model_keeps_is_forced_only_where_the_key_asks_for_a_judgement(key, declined):
    misfit = misfit_of(key, one_of("bright", "dark"), "dull")
    assert must_decline(misfit, misfit, Passages(["It is dull."])) is declined


@pytest.mark.parametrize(
    ("key", "schema", "meant", "read"),
    [
        ("amount", INTEGER, "25 euros", "25"),
        ("amount", NUMBER, "$1,200.50", "1200.50"),
        ("minutes", INTEGER, "45 min", "45"),
        ("minutes", INTEGER, "2 hours", None),
        ("v", INTEGER, "3 March", None),
        ("v", INTEGER, "ORD-4821", None),
        ("v", INTEGER, "5万", None),
        ("v", INTEGER, "5M", None),
        ("v", INTEGER, "10 or more", None),
        ("v", CURRENCY, "$", '"USD"'),
        ("v", one_of("USD", "CAD"), "$", None),
        ("v", DATE, "2024-07-21T10:00:00Z", '"2024-07-21"'),
    ],
)
def test_once_the_model_was_told_only_what_changes_nothing_is_dropped(key, schema, meant, read):
    misfit, passages = misfit_of(key, schema, meant), Passages([meant])
    assert respelling(misfit, passages, was_told=False) is None
    assert respelling(misfit, passages, was_told=True) == read
