"""A scripted server that copies the last line of its prompt into a record."""

import json

from tests.support.scripted import Script, scripted_service

SCHEMA = {
    "type": "object",
    "properties": {"said": {"type": "string"}, "id": {"type": "integer"}},
    "required": ["said", "id"],
}


def echo_service(**limits):
    def script(prompt):
        said = prompt.rpartition("<|im_end|>")[0].splitlines()[-1]
        return Script(json.dumps({"said": said, "id": len(said)}))

    return scripted_service(script, **limits)
