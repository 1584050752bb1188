"""What we know of `vllm serve`'s flags. A test holds these tables to the installed vLLM's own parser.

A flag that is neither here nor in `settings` is an engine flag, and goes to vLLM unchanged.
"""

SHORT = {
    "-asc": "api-server-count",
    "-q": "quantization",
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-pcp": "prefill-context-parallel-size",
    "-dp": "data-parallel-size",
    "-dph": "data-parallel-hybrid-lb",
    "-dpe": "data-parallel-external-lb",
    "-dpm": "data-parallel-multi-port-external-lb",
    "-ep": "enable-expert-parallel",
}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A word after one of these is not its value, so it may be the model.
SWITCH_PREFIXES = ("enable-", "disable-", "no-")
SWITCHES = _names("""
    aggregate-engine-logging allow-credentials allow-deprecated-quantization async-scheduling
    checkpoint-prepare-on-startup cohere-is-reasoning-model cudagraph-metrics data-parallel-external-lb
    data-parallel-hybrid-lb data-parallel-multi-port-external-lb dcp-q-replicate enforce-eager
    exclude-tools-when-tool-choice-none fail-on-environ-validation fully-sharded-loras grpc headless
    interleave-mm-strings jit-monitor-verbose kv-cache-metrics kv-sharing-fast-prefill language-model-only
    log-error-stack long-prefill-token-threshold-adaptive mm-device-do-normalize mm-encoder-only monokernel
    numa-bind ray-workers-use-nsight return-sampling-mask return-tokens-as-token-ids
    scheduler-reserve-full-isl shuffle-safetensors-files skip-mm-profiling skip-tokenizer-init
    sleep-mode-offload-cudagraph specialize-active-lora swa-bounded-replay tokens-only trust-remote-code
    trust-request-chat-template trust-request-mm-kwargs use-fp64-gumbel use-replayssm use-tqdm-on-load
""")
NOT_SWITCHES = _names("disable-access-log-for-endpoints")
WITHOUT_NEGATION = _names("aggregate-engine-logging disable-log-stats grpc headless")
LISTS = _names("""
    allowed-media-domains api-key collect-detailed-traces cpu-offload-params cudagraph-capture-sizes
    ignore-patterns kv-cache-dtype-skip-layers logits-processors lora-modules lora-target-modules
    masked-token-ids numa-bind-cpus numa-bind-nodes offload-params served-model-name
    sleep-preserve-parameter-names
""")

# These ask for what we always do.
ALWAYS_ON = _names("""
    enable-auto-tool-choice enable-prompt-tokens-details enable-request-id-headers enable-server-load-tracking
""")


def _because(reasons: dict[str, str]) -> dict[str, str]:
    return {name: reason for names, reason in reasons.items() for name in names.split()}


NO_EFFECT = _because(
    {
        "guided-decoding-backend structured-outputs-config": "every constraint goes to llguidance",
        "tool-strict-level": "tool arguments are always enforced",
        "chat-template-content-format": "the template shows which form of content it takes",
        "reasoning-config": "the model's family says how its reasoning ends",
        "media-io-kwargs interleave-mm-strings": "the front end decodes images and places them",
        "swap-space": "vLLM no longer has it",
        "enable-per-request-metrics": "responses do not carry these figures",
        "enable-force-include-usage": "a stream carries usage when the request asks for it",
        "fingerprint-mode fingerprint-value": "responses carry no fingerprint",
        "enable-log-outputs enable-log-deltas": "output is never logged",
        "enable-tokenizer-info-endpoint enable-scale-out enable-offline-docs cohere-format "
        "cohere-is-reasoning-model enable-flash-late-interaction": "its routes are not served",
        "trust-request-mm-kwargs mm-tensor-refs-config": "a request brings images as files, with no settings",
    }
)

_PROXY_ADVICE = "put a proxy in front for that"
REFUSED = _because(
    {
        "middleware h11-max-incomplete-event-size h11-max-header-count disable-fastapi-docs": _PROXY_ADVICE,
        "allow-credentials allowed-methods allowed-headers": "use --allowed-origins, or a proxy in front",
        "enable-ssl-refresh": "restart the server to load a new certificate",
        "trust-request-chat-template": "a request cannot bring a template; use --chat-template",
        "tool-parser-plugin reasoning-parser-plugin": "describe the family in a .toml file, "
        "and give that to --tool-call-parser",
        "exclude-tools-when-tool-choice-none": "leave the tools out of such requests",
        "reasoning-effort-map anthropic-disabled-thinking-effort": "use --default-chat-template-kwargs",
        "response-role tokens-only": "responses have one shape",
        "max-tokenize-tokens": "use --max-body-bytes",
        "tool-server": "tools run in the client",
        "scheduler-cls": "wholeturn's own scheduler class supplies the masks",
        "grpc grpc-port": "only HTTP is served",
        "headless headless-client-handshake-address": "start the other nodes with `vllm serve --headless "
        "--scheduler-cls wholeturn.engines.vllm.hook.Scheduler`",
        "data-parallel-multi-port-external-lb data-parallel-supervisor-port dp-supervisor-probe-interval-s "
        "dp-supervisor-probe-timeout-s dp-supervisor-probe-failure-threshold": "start one server a port",
    }
)

# Values of engine flags that the embedded engine meets without doing anything.
EMBEDDED_MEETS: dict[str, tuple[object, ...]] = {
    "tensor-parallel-size": (1, "1"),
    "pipeline-parallel-size": (1, "1"),
    "data-parallel-size": (1, "1"),
    "enforce-eager": (True, False),
    "enable-chunked-prefill": (True,),
    "skip-mm-profiling": (True, False),
    "disable-log-stats": (True, False),
    "disable-log-requests": (True,),
    "enable-log-requests": (False,),
    "scheduling-policy": ("priority",),
    "load-format": ("auto",),
    "config-format": ("auto",),
    "kv-cache-dtype": ("auto",),
}
