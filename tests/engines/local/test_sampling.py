from dataclasses import replace

import numpy as np
import pytest

from tests.engines.local.fakes import job
from wholeturn.engines.local.sampling import Sampler

CHANCES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
LOGITS = np.log(CHANCES).astype(np.float32)


def sampler(prompt=(0,), generated=(), seed=0, **settings):
    return Sampler(replace(job(**settings), prompt=prompt, generated=generated), len(LOGITS), seed)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_k": 99}, CHANCES),
        ({"top_p": 0.75}, [0, 4, 0, 3, 1.5]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 4, 0, 3, 0]),  # top_p is a share of what top_k left
        ({"min_p": 0.3}, [0, 4, 0, 3, 1.5]),
        ({"logit_bias": {1: -100, 2: float(np.log(4))}}, [1, 0, 2, 3, 1.5]),
    ],
)
def test_draws_follow_the_distribution(settings, weights):
    one, draws = sampler(**{"temperature": 1.0} | settings), []
    for _ in range(4000):
        draws.append(one.choose(LOGITS, None))
        one.record(draws[-1])
    shares, expected = np.bincount(draws, minlength=5) / len(draws), np.divide(weights, np.sum(weights))
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"prompt": (1,), "repetition_penalty": 1.5}, 3),
        ({"generated": (1,), "repetition_penalty": 1.5}, 3),
        ({"prompt": (1,), "presence_penalty": 2.0, "frequency_penalty": 2.0}, 1),  # these count output only
        ({"generated": (1, 1), "presence_penalty": 0.2}, 1),
        ({"generated": (1, 1), "frequency_penalty": 0.2}, 3),
        ({"generated": (4,), "presence_penalty": -2.0}, 4),
    ],
)
def test_penalties(settings, expected):
    ids = np.array([1, 3, 4])
    assert sampler(**settings).choose(LOGITS, None) == expected
    assert sampler(**settings).choose(LOGITS[ids], ids) == expected


@pytest.mark.parametrize(
    "settings", [{"temperature": 2e-5}, {"temperature": 1.0, "repetition_penalty": 1e-60}]
)
def test_extreme_settings_still_choose_the_best(settings):
    assert sampler(prompt=(1,), **settings).choose(LOGITS + 9, None) == 1


def test_the_replacement_of_a_banned_token_is_a_fresh_draw():
    others, draws = np.array([0, 2, 3, 4]), []
    for seed in range(3000):
        if sampler(seed=seed, temperature=1.0).choose(LOGITS, None) == 1:
            draws.append(
                sampler(seed=seed, temperature=1.0, rules={"banned": (1,)}).choose(LOGITS[others], others)
            )
    np.testing.assert_allclose(np.bincount(draws)[others] / len(draws), CHANCES[others] / 0.6, atol=0.04)
