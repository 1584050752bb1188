"""A short run of the soak. Its client checks every answer; memory is judged only in the long run."""

from benchmarks import soak


def test_every_kind_of_request_ends_as_it_should_over_real_http():
    counts, _ = soak.run(1000)
    assert counts.total() == 1000 and counts.keys() == soak.KINDS.keys()
