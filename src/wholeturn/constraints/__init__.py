"""Admits a constraint of any kind, and returns the `Checker` that stands for it from then on.

>>> checker = admit(Constraint("json", {"type": "array", "minItems": 1}), Limits())
>>> checker.suffix('["a').text
'"]'
"""

from wholeturn.constraints.admission import admit, admit_tool
from wholeturn.constraints.checker import Checker, Suffix, Violation
from wholeturn.constraints.json_checker import JsonChecker
from wholeturn.schema.compile.strings import raw_string_terminal

__all__ = ["Checker", "JsonChecker", "Suffix", "Violation", "admit", "admit_tool", "raw_string_terminal"]
