"""Seeded requests in OpenAI's form. A client sends the requests of one conversation in order."""

# ruff: noqa: SIM905 - word lists read better as text

import json
import random

FIRST_NAMES = (
    "Maria James Aisha Chen Olga Tomas Priya Noah Fatima Lucas Ingrid Kwame Yuki Hannah Diego".split()
)
LAST_NAMES = (
    "Gonzalez Okafor Lindqvist Nakamura Petrov Walsh Sharma Dubois Kowalski Haddad Rossi Baker".split()
)
CITIES = [
    "Lisbon",
    "San Francisco",
    "Nairobi",
    "Oslo",
    "Buenos Aires",
    "Osaka",
    "Toronto",
    "New Delhi",
    "Lyon",
]
COMPANIES = [
    "Northwind Traders",
    "Helios Energy",
    "Blue Finch Labs",
    "Orbit Freight",
    "Cedar Health",
    "Quanta",
]
JOBS = ["data analyst", "nurse", "civil engineer", "sales manager", "teacher", "chef", "software developer"]
TEXTS = [
    "{name}, {age}, has worked as a {job} at {company} since {start_year}. Based in {city}, they can be "
    "reached at {email}.",
    "We spoke to {name} in {city}, where they live. The {age}-year-old {job} joined {company} in "
    "{start_year}. Questions go to {email}.",
    "Hi, I am {name} ({email}). I started at {company} in {start_year} and I am a {job} there. I am {age} "
    "years old and my home is in {city}.",
    "In {start_year}, {company} hired a new {job}: {name} of {city}, who is now {age}. Write to {email} to "
    "get in touch.",
]
RECORD_FIELDS = {
    "name": "string",
    "age": "integer",
    "city": "string",
    "job": "string",
    "company": "string",
    "start_year": "integer",
    "email": "string",
}
RECORD_INSTRUCTION = (
    "Extract the person described in the user's text. Answer with one JSON object and nothing else. Its keys "
    "are " + ", ".join(f"{name} ({kind})" for name, kind in RECORD_FIELDS.items()) + "."
)

# name: (description, string arguments, integer arguments, what a user might ask)
TOOLS = {
    "get_weather": (
        "Weather forecast",
        "city",
        "days",
        "What is the weather in {city} for the next {n} days?",
    ),
    "book_hotel": ("Reserve a room", "city guest", "nights", "Book {name} a hotel in {city} for {n} nights."),
    "find_flights": ("Search flights", "origin destination", "", "Find flights from {city} to Madrid."),
    "send_email": ("Send an email", "address subject", "", "Email {email} with the subject Budget review."),
    "add_contact": ("Save a contact", "name email", "", "Save {name}, {email}, as a contact."),
    "book_table": ("Reserve a table", "city name", "guests", "Get {name} a table for {n} in {city}."),
    "stock_price": ("Price of a share", "company", "", "How much is a share of {company}?"),
    "search_jobs": ("Search vacancies", "title city", "", "Are there jobs for a {job} in {city}?"),
    "set_timer": ("Start a timer", "label", "minutes", "Set a timer called tea for {n} minutes."),
    "local_time": ("Time in a city", "city", "", "What time is it in {city}?"),
    "rent_car": ("Rent a car", "city driver", "days", "Rent {name} a car in {city} for {n} days."),
    "company_news": ("Latest articles", "company", "count", "Show {n} news stories about {company}."),
    "create_meeting": ("Plan a meeting", "guest", "hour", "Plan a meeting with {name} at {n} o'clock."),
    "track_order": ("Find a parcel", "customer", "number", "Where is order {age} of {name}?"),
    "send_invoice": ("Bill a company", "company", "amount", "Bill {company} for {start_year} dollars."),
    "find_employee": ("Look up staff", "name company", "", "Look up {name} at {company}."),
    "get_directions": ("Route by road", "origin destination", "", "How do I drive from {city} to the coast?"),
    "average_salary": ("Typical pay", "job city", "", "What does a {job} earn in {city}?"),
    "reset_password": ("Reset an account", "email", "", "Reset the password of {email}."),
    "list_events": ("Events in a city", "city", "limit", "List {n} events in {city}."),
}
TOPICS = (
    "rivers bridges bees libraries volcanoes trains coffee glaciers chess maps telescopes deserts".split()
)
WARM_UP_SEED = 1_000_000
AGENT_TURNS = 4
AGENT_TOOLS = list(TOOLS)[:5]


def object_schema(fields):
    properties = {name: {"type": kind} for name, kind in fields.items()}
    return {
        "type": "object",
        "properties": properties,
        "required": list(fields),
        "additionalProperties": False,
    }


RECORD_SCHEMA = object_schema(RECORD_FIELDS)
RECORD_FORMAT = {"type": "json_schema", "json_schema": {"name": "person", "schema": RECORD_SCHEMA}}


def person(rng):
    first, last = rng.choice(FIRST_NAMES), rng.choice(LAST_NAMES)
    return {
        "name": f"{first} {last}",
        "age": rng.randint(23, 67),
        "city": rng.choice(CITIES),
        "job": rng.choice(JOBS),
        "company": rng.choice(COMPANIES),
        "start_year": rng.randint(2005, 2024),
        "email": f"{first[0]}{last}{rng.randint(1, 99)}@example.com".lower(),
    }


def extraction(seed):
    """The messages of one extraction task, and its right answer."""
    rng = random.Random(seed)
    answer = person(rng)
    text = rng.choice(TEXTS).format(**answer)
    return [{"role": "system", "content": RECORD_INSTRUCTION}, {"role": "user", "content": text}], answer


def tool_list(names=TOOLS, prefix=""):
    tools = []
    for name in names:
        description, strings, integers, _ = TOOLS[name]
        fields = dict.fromkeys(strings.split(), "string") | dict.fromkeys(integers.split(), "integer")
        function = {"name": prefix + name, "description": description, "parameters": object_schema(fields)}
        tools.append({"type": "function", "function": function})
    return tools


def call_schema(tools):
    """What a call of one of the tools looks like, for a server that cannot call tools with this model."""
    calls = []
    for function in (tool["function"] for tool in tools):
        properties = {"name": {"const": function["name"]}, "arguments": function["parameters"]}
        calls.append(object_schema(dict.fromkeys(properties, "")) | {"properties": properties})
    return {"anyOf": calls}


def _ask(rng, name):
    return {"role": "user", "content": TOOLS[name][3].format(**person(rng), n=rng.randint(2, 9))}


def _calling(messages, names):
    choice = {"tool_choice": "required", "parallel_tool_calls": False}
    return {"messages": messages, "tools": tool_list(names), **choice, "max_tokens": 96}


def records(seed):
    return [{"messages": extraction(seed)[0], "response_format": RECORD_FORMAT, "max_tokens": 160}]


def tools(seed):
    rng = random.Random(seed)
    return [_calling([_ask(rng, rng.choice(list(TOOLS)))], TOOLS)]


def agent(seed):
    """The history is scripted, so that every server reads the same text."""
    rng, history, requests = random.Random(seed), [], []
    for turn in range(AGENT_TURNS):
        name = rng.choice(AGENT_TOOLS)
        history.append(_ask(rng, name))
        requests.append(_calling(list(history), AGENT_TOOLS))
        _, strings, integers, _ = TOOLS[name]
        values = {"address": "team@example.com", "subject": "Budget review"} | person(rng)
        values |= {"guest": values["name"], "origin": values["city"], "destination": "Madrid"}
        arguments = {key: values[key] for key in strings.split()} | dict.fromkeys(integers.split(), 3)
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": f"call_{turn}", "type": "function", "function": function}
        result = json.dumps({"status": "done", "reference": rng.randint(100, 999)})
        history.append({"role": "assistant", "content": None, "tool_calls": [call]})
        history.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return requests


def plain(seed):
    rng = random.Random(seed)
    question = (
        f"Write a long story about {rng.choice(TOPICS)} in {rng.choice(CITIES)}, {rng.randint(1800, 2020)}."
    )
    return [{"messages": [{"role": "user", "content": question}], "max_tokens": 64}]


WORKLOADS = {"records": records, "tools": tools, "agent": agent, "plain": plain}
