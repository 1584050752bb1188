"""The size of the store of responses after 200 and after 2,000 turns of one conversation.

python -m benchmarks.store
"""

import asyncio
import tempfile
from pathlib import Path

from tests.api.fake import FakeService, client_of
from wholeturn.core.http import StoreOptions


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        file, service, sizes, previous, said = Path(folder, "store"), FakeService(), {}, None, 0
        async with client_of(service, store=StoreOptions(str(file))) as client:
            for turn in range(1, 2001):
                text = f"{turn} " + "words " * 330
                answer = await client.post(
                    "/v1/responses", json={"input": text, "previous_response_id": previous}
                )
                previous, said = answer.json()["id"], said + len(text)
                service.requests.clear()
                if turn in (200, 2000):
                    sizes[turn] = file.stat().st_size  # noqa: ASYNC240
                    print(f"{turn} turns, {said / 1e6:.2f} MB of text: {sizes[turn] / 1e6:.2f} MB on disk")
    print(f"2,000 turns against 200: {sizes[2000] / sizes[200]:.1f}")


if __name__ == "__main__":
    asyncio.run(main())
