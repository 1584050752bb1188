"""Which prompt vLLM is sent: it expands placeholders, unless it tokenises with mistral-common."""

import pytest

from tests.support.models import mistral, smolvlm
from wholeturn.core.job import ImageFile, Job, MaskRules, PlacedImage
from wholeturn.core.limits import Limits
from wholeturn.core.request import Sampling
from wholeturn.engines.http.client import HandshakeContext
from wholeturn.engines.vllm.client import VllmClient


class Recorder:
    def __init__(self, tokens_in_a_mark):
        self._count = tokens_in_a_mark

    async def json(self, path, body):
        return {"count": self._count}

    async def events(self, path, body, headers):
        self.body = body
        yield [b"[DONE]"]


@pytest.mark.parametrize(
    ("model", "tokens_in_a_mark", "sent"),
    [
        (smolvlm, 3, (1, 10, 2, 10, 3)),
        (lambda: mistral("spm"), 1, (1, 10, 2, 10, 3)),
        (lambda: mistral("spm"), 3, (1, 10, 12, 2, 10, 13, 3)),
    ],
)
async def test_an_image_is_expanded_exactly_once(model, tokens_in_a_mark, sent):
    http, file = Recorder(tokens_in_a_mark), ImageFile(b"\x89PNG", b"\x07")
    client = VllmClient(HandshakeContext(http, model().tokenizer, Limits(), None), [{"max_model_len": 99}])
    images = PlacedImage(file, 1, 3, 10), PlacedImage(file, 4, 6, 10)
    job = Job("a", (1, 10, 12, 2, 10, 13), (3,), 5, MaskRules((0,)), Sampling(), images=images)
    assert [step async for step in client.complete(job)] == []
    assert http.body["token_ids"] == sent
    part = {"type": "image_url", "url": "data:image/png;base64,iVBORw==", "uuid": "07"}
    assert http.body["content_parts"] == [part] * 2
