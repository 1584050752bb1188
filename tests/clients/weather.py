"""One small task for every client. Its values are closed sets, so that a tiny model finishes it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

City = Literal["Oslo", "Lima"]
CITIES = ("Oslo", "Lima")
QUESTION = "What is the weather in Oslo?"
MESSAGES = [{"role": "user", "content": QUESTION}]
MAX_TOKENS = 96


class Lookup(BaseModel):
    """Look up the weather in a city."""

    model_config = ConfigDict(extra="forbid")

    city: City


class Report(BaseModel):
    """The weather in a city."""

    model_config = ConfigDict(extra="forbid")

    city: City
    sky: Literal["sunny", "rainy"]


class Essay(BaseModel):
    """Too long for any small budget."""

    model_config = ConfigDict(extra="forbid")

    text: str
    finished: bool
