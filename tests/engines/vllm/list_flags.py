"""For vLLM's interpreter. Lists each flag of `vllm serve`, its values, and if it is the front end's."""

import json

from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

flags = {
    flag: ({0: "none", "+": "many", "*": "many"}.get(action.nargs, "one"), group.title == "Frontend")
    for group in make_arg_parser(FlexibleArgumentParser())._action_groups
    for action in group._group_actions
    for flag in action.option_strings
}
print(json.dumps(flags))
