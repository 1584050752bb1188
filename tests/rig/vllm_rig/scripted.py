"""A model with no weights, which says what each request's `vllm_xargs["script"]` tells it to.

The script is a JSON object, and all its keys are optional:

    tokens  what the model wants to say; one that the mask forbids is skipped
    loop    what it then repeats for ever; by default it ends its turn
    fault   at position `at`: "illegal" (token 0, against the mask), "stall" or "die"
    then    the script for the turn's next job, which otherwise goes on with this one
    step_s  how long each step takes
    record  a file, to which a line is added with what the worker was asked

It obeys `allowed_token_ids` and bans in `logit_bias` as it does a mask.
Its drafts are the tokens that it wants next, allowed or not. It cannot read a prompt in chunks.
RIG_STEP_MS makes each step last that long, as on a GPU: masks are made meanwhile, and sampling waits.
"""

import itertools
import json
import os
import re
import signal
import time

import numpy as np
import vllm
from cachetools import LRUCache
from vllm.v1.outputs import DraftTokenIds, LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes

_SINCE_0_35 = vllm.__version_tuple__ >= (0, 35)  # each request has 1 + k mask rows, drafted or not
_JOB_NUMBER = re.compile(r"cmpl-[0-9a-f]{32}-(\d+)-0")
_ATTEMPT = re.compile(r"-[0-9a-f]{8}$")  # what vLLM adds to a request's id
_ALTERNATIVES = 20
_STEP_S = float(os.environ.get("RIG_STEP_MS", 0)) / 1000
_beginnings = LRUCache(4096)  # of jobs, which may come again with more tokens: prompt length and position


class _Speaker:
    def __init__(self, request):
        self.sampling = request.sampling_params
        script = json.loads((self.sampling.extra_args or {}).get("script", "{}"))
        for _ in range(int(found[1]) if (found := _JOB_NUMBER.match(request.req_id)) else 0):
            script = script.get("then") or script
        self.script, self.masked = script, False
        self._tokens, self._loop = script.get("tokens", []), script.get("loop", [])
        self._ends = sorted(self.sampling.all_stop_token_ids) or [0]
        self._allowed = set(self.sampling.allowed_token_ids or ())
        self._banned = {token for token, bias in (self.sampling.logit_bias or {}).items() if bias <= -100}
        self._at = 0
        if self._tokens or self._loop:
            self._find_place(request)
        self._record = {
            "adapter": request.lora_request and request.lora_request.lora_name,
            "xargs": sorted(self.sampling.extra_args or ()),
            "stop": self.sampling.stop,
            "structured_outputs": self.sampling.structured_outputs is not None,
        } | {name: getattr(self.sampling, name) for name in ("temperature", "top_p", "top_k", "seed")}

    def _find_place(self, request):
        prompt, tokens, job = request.prompt_token_ids, self._tokens, _ATTEMPT.sub("", request.req_id)
        if job not in _beginnings:
            tail = list(prompt[-len(tokens) :])
            said = (
                n for n in range(len(tokens), 0, -1) if tail[-1] == tokens[n - 1] and tail[-n:] == tokens[:n]
            )
            _beginnings[job] = len(prompt), next(said, 0)
        length, self._at = _beginnings[job]
        for token in prompt[length:]:
            self._at += next((ahead + 1 for ahead in self._horizon() if self.wanted(ahead) == token), 0)

    def _horizon(self):
        return range(max(len(self._tokens) - self._at, 0) + len(self._loop) + 1)

    def _may_say(self, mask, token):
        return (
            _allows(mask, token)
            and token not in self._banned
            and (not self._allowed or token in self._allowed)
        )

    def wanted(self, ahead=0):
        past = self._at + ahead - len(self._tokens)
        if past < 0:
            return self._tokens[past]
        return self._loop[past % len(self._loop)] if self._loop else self._ends[-1]

    def say(self, mask):
        """The next token, and whether it is the one that was drafted."""
        if self._record and (path := self.script.get("record")):
            with open(path, "a") as file:
                print(
                    json.dumps(self._record | {"masked": mask is not None, "process": os.getpid()}), file=file
                )
        self._record = None
        match self.script.get("fault") if self._at >= self.script.get("at", 0) else None:
            case "illegal":
                return 0, False
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "stall":
                time.sleep(3600)
        for ahead in self._horizon():
            if self._may_say(mask, token := self.wanted(ahead)):
                self._at += ahead + 1
                return token, ahead == 0
        if mask is None:
            others = sorted(self._allowed) or itertools.count()
        else:
            others = [int(np.unpackbits(mask.view(np.uint8), bitorder="little").argmax())]
        return next((t for t in itertools.chain(self._ends, others) if self._may_say(mask, t)), 0), False


class Worker:
    def __init__(self, vllm_config, **_):
        self.vllm_config = vllm_config
        self._drafts = vllm_config.num_speculative_tokens
        self._speakers, self._step, self._spoke = {}, None, []

    def __getattr__(self, name):
        """The rest of a worker's many duties come to nothing here."""
        if name.startswith("_") or name in ("use_v2_model_runner", "iteration_timer"):
            raise AttributeError(name)
        return lambda *_, **__: None

    def add_lora(self, request):
        return True

    def get_kv_cache_spec(self):
        return {}

    def get_kv_cache_layer_configs(self):
        return {}

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def get_supported_tasks(self):
        return ("generate",)

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def execute_model(self, step):
        for name in step.finished_req_ids:
            self._speakers.pop(name, None)
        self._speakers |= {request.req_id: _Speaker(request) for request in step.scheduled_new_reqs}
        self._step, self._ready_at = step, time.monotonic() + _STEP_S
        return None if step.total_num_scheduled_tokens else _output([])

    def sample_tokens(self, grammar):
        if _STEP_S:
            time.sleep(max(self._ready_at - time.monotonic(), 0))
        drafted, first_rows, row = self._step.scheduled_spec_decode_tokens, {}, 0
        for name in grammar.structured_output_request_ids if grammar else ():
            first_rows[name] = row
            row += 1 + (self._drafts if _SINCE_0_35 else len(drafted.get(name, ())))
        self._spoke, sampled = list(self._step.num_scheduled_tokens), []
        speakers = [self._speakers[name] for name in self._spoke]
        if step_s := max(speaker.script.get("step_s", 0) for speaker in speakers):
            time.sleep(step_s)
        for name, speaker in zip(self._spoke, speakers, strict=True):
            sampled.append([])
            for position in range(1 + len(drafted.get(name, ()))):
                mask = grammar.grammar_bitmask[first_rows[name] + position] if name in first_rows else None
                token, as_drafted = speaker.say(mask)
                sampled[-1].append(token)
                if not as_drafted:
                    break
        scored = any(speaker.sampling.logprobs is not None for speaker in speakers)
        return _output(self._spoke, sampled_token_ids=sampled, logprobs=_scores(sampled) if scored else None)

    def take_draft_token_ids(self):
        names = [name for name in self._spoke if name in self._speakers]
        return DraftTokenIds(
            names, [[*map(self._speakers[name].wanted, range(self._drafts))] for name in names]
        )


def _allows(mask, token):
    return mask is None or int(mask[token >> 5]) >> (token & 31) & 1


def _scores(sampled):
    """Each token is its own best alternative, ahead of the next ids."""
    tokens = np.concatenate(sampled)
    ranks = np.array([0, *range(_ALTERNATIVES)])
    logprobs = np.tile(-1.0 - ranks, (len(tokens), 1))
    starts = np.cumsum([0, *map(len, sampled)]).tolist()
    return LogprobsLists(tokens[:, None] + ranks, logprobs, np.ones(len(tokens), dtype=int), starts)


def _output(names, **fields):
    if not _SINCE_0_35:
        fields["req_id_to_index"] = {name: index for index, name in enumerate(names)}
    return ModelRunnerOutput(req_ids=names, **fields)
