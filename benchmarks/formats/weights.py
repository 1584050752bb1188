"""Whether real weights call a tool, with no flags or with the learned format alone.

    python -m benchmarks.formats.weights ibm-granite/granite-4.0-350m [--learned]
    python -m benchmarks.formats.weights HuggingFaceTB/SmolLM3-3B --reasons [--learned]

It exits with 1 unless the model makes the right call, after reasoning if `--reasons` is given.
"""

import argparse
import sys

import wholeturn
from wholeturn.core.source import ModelSource
from wholeturn.model.loading import load_model


def get_weather(city: str) -> str:
    """Get today's weather in a city."""
    return f"Snow in {city}"


def calls_rightly(args, parser):
    model = load_model(ModelSource(args.model, format=parser))
    options = {"tool_call_parser": parser} if parser else {}
    with wholeturn.load(args.model, max_model_len=1024, dtype=args.dtype, **options) as llm:
        result = llm.ask("What is the weather in Oslo?", tools=[get_weather], temperature=0, max_tokens=400)
    calls = [(call.name, call.arguments) for call in result.calls]
    print(f"{model.origin} ({model.layout.format.name}), {result.completion_tokens} tokens")
    print(f"  reasoning {result.reasoning!r}\n  text {result.text!r}\n  calls {calls}", flush=True)
    right = calls == [("get_weather", {"city": "Oslo"})] and result.closure is None
    return right and bool(result.reasoning) == args.reasons and model.origin != "generic"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--reasons", action="store_true")
    parser.add_argument("--learned", action="store_const", const="learned")
    parser.add_argument("--dtype", default="auto", help="bfloat16 takes half the memory of float32")
    args = parser.parse_args()
    return not calls_rightly(args, args.learned)


if __name__ == "__main__":
    sys.exit(main())
