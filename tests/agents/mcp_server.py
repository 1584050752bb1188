"""An MCP server on standard input and output, with one tool."""

import json
import sys

TOOL = {
    "name": "tide",
    "description": "The height of the tide in a harbour.",
    "inputSchema": {
        "type": "object",
        "properties": {"harbour": {"$ref": "#/$defs/Harbour"}},
        "required": ["harbour"],
        "$defs": {"Harbour": {"type": "string", "enum": ["Bergen", "Brest"]}},
    },
    "annotations": {"readOnlyHint": True},
}


def result(method, params):
    if method == "initialize":
        about = {"name": "coast", "version": "1"}
        return {
            "protocolVersion": params["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": about,
        }
    if method == "tools/call":
        return {"content": [{"type": "text", "text": f"{params['arguments']['harbour']} has 1.83 m"}]}
    return {"tools/list": {"tools": [TOOL]}, "ping": {}}.get(method)


for line in sys.stdin:
    message = json.loads(line)
    if "id" in message:
        found = result(message["method"], message.get("params"))
        answer = (
            {"error": {"code": -32601, "message": "No such method"}} if found is None else {"result": found}
        )
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)
