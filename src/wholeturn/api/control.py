"""vLLM's routes that change the engines: LoRA adapters, and sleep."""

import json
from typing import TYPE_CHECKING

from starlette.responses import Response

from wholeturn.api.delivery import json_response
from wholeturn.protocol.body import Json, refusal

if TYPE_CHECKING:
    from wholeturn.service import Service


async def change_adapters(service: "Service", route: str, body: Json) -> Response:
    if not isinstance(body.get("lora_name"), str):
        raise refusal("lora_name", "should be a string")
    return Response((await service.control.call(route, body))[0])


async def sleep_or_wake(service: "Service", route: str, query: str) -> Response:
    answers = await service.control.call(f"{route}?{query}", {})
    return Response(answers[0], media_type="application/json")


async def is_sleeping(service: "Service") -> Response:
    answers = await service.control.call("/is_sleeping")
    return json_response({"is_sleeping": any(json.loads(answer)["is_sleeping"] for answer in answers)})
