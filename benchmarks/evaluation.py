"""Does lm-eval score a model through wholeturn as it does through transformers?

pip install 'lm-eval[api,hf]'
wholeturn serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32
python benchmarks/evaluation.py http://127.0.0.1:8000
"""

import json
import sys
import tempfile
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each is a question, its right answer and two wrong ones.
QUESTIONS = [
    ("What is the capital of Norway?", "Oslo", "Lima", "Cairo"),
    ("Which gas do plants take in?", "carbon dioxide", "helium", "neon gas"),
    ("How many legs has a spider?", "eight", "six", "four"),
    ("What does ice become when it melts?", "liquid water", "dry sand", "a cloud of smoke"),
    ("Which planet is nearest to the sun?", "Mercury", "Neptune", "Saturn"),
    ("What is 7 times 8?", "56", "54", "63"),
    ("Which language is spoken in São Paulo?", "Portuguese", "Finnish", "日本語"),
    ("What do bees make?", "honey 🍯", "glass", "wool"),
    ("Which metal is liquid at room temperature?", "mercury", "iron", "copper"),
    ("What is the opposite of tall?", "short", "wide", "heavy"),
    ("Which ocean lies west of Portugal?", "the Atlantic", "the Pacific", "the Indian Ocean"),
    ("How many days has a leap year?", "366.", "365.", "364."),
]


def scores(folder: Path, backend: str, **arguments: object) -> tuple[float, list[tuple[float, bool]]]:
    """The accuracy, and for each choice its log-likelihood and whether it is the greedy one."""
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "test.jsonl")}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    manager = TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(
        backend, arguments, [task], batch_size=4, device="cpu", task_manager=manager
    )
    each = [tuple(pair) for sample in found["samples"]["questions"] for pair in sample["filtered_resps"]]
    return found["results"]["questions"]["acc,none"], each


def main(url: str) -> int:
    with tempfile.TemporaryDirectory() as name:
        rows = (json.dumps({"question": question, "choices": choices}) for question, *choices in QUESTIONS)
        (Path(name) / "test.jsonl").write_text("\n".join(rows))
        served = {"base_url": f"{url}/v1/completions", "tokenizer_backend": "huggingface"}
        ours, our_choices = scores(Path(name), "local-completions", model=MODEL, **served)
        theirs, their_choices = scores(Path(name), "hf", pretrained=MODEL, dtype="float32")
    pairs = list(zip(our_choices, their_choices, strict=True))
    gap, same = max(abs(a[0] - b[0]) for a, b in pairs), sum(a[1] == b[1] for a, b in pairs)
    print(f"Accuracy: {ours:.3f} through wholeturn, {theirs:.3f} through transformers")
    print(
        f"{len(pairs)} choices: log-likelihoods differ by at most {gap:.5f}, and {same} agree on being greedy"
    )
    return int(ours != theirs or gap > 0.01 or same < len(pairs))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
