"""The scheduler with images, whose encoder runs beside it."""

import threading
from dataclasses import dataclass, replace

import pytest

from tests.engines.local.fakes import Bench, ToyNetwork, job
from tests.support.commands import wait_for
from wholeturn.core.errors import RequestError
from wholeturn.core.job import ImageFile, PlacedImage
from wholeturn.engines.local.encoder_cache import EncoderCache


@dataclass(frozen=True)
class Features:
    file: bytes
    size_bytes = 1


class Vision:
    def __init__(self):
        self.encoded, self.may_finish = [], threading.Event()

    def encode(self, file):
        assert self.may_finish.wait(60)
        self.encoded.append(file)
        if file == b"bad":
            raise RequestError("refused")
        return Features(file)


class TwoWayNetwork(ToyNetwork):
    def span_end(self, wanted, images):
        return next((seen.end for seen in images if seen.start < wanted < seen.end), wanted)


@pytest.fixture
def vision():
    return Vision()


@pytest.fixture
def bench(vision):
    return Bench(TwoWayNetwork(), EncoderCache(vision, cache_bytes=8), max_num_batched_tokens=8)


def showing(file, **options):
    plain = job("the cat sat on the mat " * 4, length=2, **options)
    return replace(plain, images=(PlacedImage(ImageFile(file, file), 5, 19, 0),))


def finish(bench, *outcomes):
    wait_for(lambda: bench.step(20) or all(outcome.done for outcome in outcomes), 60)


def test_others_go_on_while_an_image_is_encoded_and_a_bad_one_ends_its_own_job(bench, vision):
    bad, good, text = bench.add(showing(b"bad")), bench.add(showing(b"red")), bench.add(job())
    finish(bench, text)
    assert not (bad.done or good.tokens)
    vision.may_finish.set()
    finish(bench, bad, good)
    assert (type(bad.error), good.error, bench.scheduler.kv_usage) == (RequestError, None, 0)


def test_only_the_same_image_shares_blocks_or_an_encoding(bench, vision):
    vision.may_finish.set()
    for each in (
        showing(b"red"),
        showing(b"blue"),
        showing(b"red"),
        showing(b"red", fields={"cache_salt": "a"}),
    ):
        finish(bench, bench.add(each))
    spans = [span for batch in bench.network.batches for span in batch if span.images]
    assert [(span.owner, span.images[0].features.file) for span in spans] == [
        (0, b"red"),
        (1, b"blue"),
        (3, b"red"),
    ]
    assert all(span.start <= 5 and span.start + len(span.tokens) >= 19 for span in spans)
    assert vision.encoded == [b"red", b"blue"]
