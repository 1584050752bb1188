"""A model that means one JSON value, and finds its way back to it wherever it is resumed."""

import json

from tests.support.scripted import Script, play
from wholeturn.schema.complete.partial import Container, Member, Scalar, read


def rest_of(value, begun, spelling):
    """What a model that means `value` adds to a partial instance, which may differ from it."""
    if isinstance(begun, Member):
        return ""
    whole = json.dumps(value, **spelling)
    if begun is None:
        return whole
    if isinstance(begun, Scalar):
        if begun.kind != "string":
            return whole.removeprefix(begun.text) if whole.startswith(begun.text) else ""
        on_track = isinstance(value, str) and value.startswith(begun.text)
        return json.dumps(value[len(begun.text) :] if on_track else "", **spelling)[1:]
    return _rest_of_container(value, begun, spelling)


def _rest_of_container(value, frame: Container, spelling):
    keyed = frame.kind == "object"
    written = {member.key for member in frame.members} if keyed else set(range(len(frame.members)))
    left = [key for key in (value if keyed else range(len(value))) if key not in written]
    parts = []
    if frame.after in ("key", "colon"):
        key = frame.key.text if keyed else len(frame.members)
        lead = ": " if frame.after == "key" else " " * (frame.child is None)
        parts = [lead + rest_of(value[key] if key in left else None, frame.child, spelling)]
        left = [each for each in left if each != key]
    elif frame.after == "part of key":
        key = next(key for key in left if key.startswith(frame.key.text))
        parts = [f"{json.dumps(key[len(frame.key.text) :])[1:]}: {json.dumps(value[key], **spelling)}"]
        left.remove(key)
    elif frame.after == "member" and frame.members:
        parts = [""]
    parts += [f"{json.dumps(key)}: " * keyed + json.dumps(value[key], **spelling) for key in left]
    return " " * (frame.after == "comma") + ", ".join(parts) + ("}" if keyed else "]")


def meaning(model, value, lead="", tail="", **spelling):
    """A token source for `drive`. `lead` and `tail` are the markup around the value."""

    def source(job):
        said = model.vocabulary.spell(job.generated).decode()
        begun = read(said.removeprefix(lead)) if said else None
        return play(Script((said or lead) + rest_of(value, begun, spelling) + tail), model, job)

    return source
