"""`vllm serve` with our scheduler class, or without it if this vLLM lacks what that class builds on."""

import sys
from importlib import import_module

from wholeturn.engines.vllm.wire import SCHEDULER_CLASS


def main() -> None:
    serve = import_module("vllm.entrypoints.cli.main").main
    try:
        import_module("wholeturn.engines.vllm.hook").check_interface()
        sys.argv += ["--scheduler-cls", SCHEDULER_CLASS]
    except Exception as error:  # whatever another release raises
        print(f"WARNING This vLLM cannot take wholeturn's hook ({error!r})", file=sys.stderr)
    serve()


if __name__ == "__main__":
    main()
