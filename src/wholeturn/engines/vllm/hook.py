"""Our masks inside vLLM: `vllm serve --scheduler-cls wholeturn.engines.vllm.hook.Scheduler`.

vLLM's scheduler is not a public interface, so we lean on it as little as we can. A request that brings
our rules is given a grammar object as it is added. vLLM's own manager then asks that object for masks,
drafts included, and never compiles anything for it. Other requests are left alone.
"""

import logging
from typing import Any

import torch
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler as SyncScheduler
from vllm.v1.request import RequestStatus
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar
from vllm.v1.structured_output.request import StructuredOutputRequest

from wholeturn.core.source import ModelSource
from wholeturn.engines.vllm import wire
from wholeturn.engines.vllm.masks import Masker, MaskerFactory, Refusal

logger = logging.getLogger("vllm.wholeturn")
StructuredOutputGrammar.register(Masker)
StructuredOutputGrammar.register(Refusal)


def check_interface() -> None:
    """Raise if this vLLM lacks something that is used below."""
    if missing := [name for name in StructuredOutputGrammar.__abstractmethods__ if not hasattr(Masker, name)]:
        raise AttributeError(f"its grammars need {', '.join(missing)}")
    _ = SyncScheduler.add_request, SyncScheduler.shutdown, RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
    _ = _structured_request().grammar


def _structured_request() -> Any:
    structured = StructuredOutputRequest(params=StructuredOutputsParams(grammar=wire.KEY))
    structured.reasoning_ended = True  # no reasoning gate: our grammar covers the whole turn
    return structured


class Scheduler(SyncScheduler):  # type: ignore[misc]
    """Becomes the asynchronous kind where vLLM would have chosen that."""

    def __new__(cls, *_: Any, vllm_config: Any, **__: Any) -> "Scheduler":
        return object.__new__(_AsyncScheduler if vllm_config.scheduler_config.async_scheduling else cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._factory: MaskerFactory | None = None
        try:
            self._factory = self._make_factory()
        except (AttributeError, TypeError):  # the front end sees that masks are not applied, and does without
            logger.exception("This vLLM cannot take wholeturn's hook")

    def _make_factory(self) -> MaskerFactory:
        config, model = self.vllm_config, self.vllm_config.model_config
        own_tokenizer = model.tokenizer != model.model or model.tokenizer_revision != model.revision
        factory = MaskerFactory(
            ModelSource(
                model.model,
                model.revision,
                config.load_config.download_dir,
                model.trust_remote_code,
                model.tokenizer if own_tokenizer else None,
                model.tokenizer_revision if own_tokenizer else None,
            )
        )
        # Before 0.35 the manager asks its backend for this buffer, and our requests give it no backend.
        rows = config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens)
        shape = rows, -(-model.get_vocab_size() // 32)
        self.structured_output_manager._grammar_bitmask = torch.full(shape, -1, dtype=torch.int32)
        return factory

    def add_request(self, request: Any) -> None:
        extra = getattr(request.sampling_params, "extra_args", None) or {}
        if self._factory and wire.KEY in extra:
            structured = _structured_request()
            # Popped, or a grammar of megabytes would be copied to every worker.
            structured.grammar = self._factory.submit(extra.pop(wire.KEY), request.prompt_token_ids or ())
            request.structured_output_request = structured
            request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        super().add_request(request)

    def shutdown(self) -> None:
        if self._factory:
            self._factory.close()
        super().shutdown()


class _AsyncScheduler(Scheduler, AsyncScheduler):  # type: ignore[misc]
    pass
