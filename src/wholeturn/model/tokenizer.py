"""The two kinds of tokenizer that models ship, behind one loader."""

from pathlib import Path

from wholeturn.core.errors import SetupError
from wholeturn.core.source import ModelSource
from wholeturn.model.files import has_mistral_weights, model_folder, read_config, tokenizer_folder
from wholeturn.model.huggingface import HuggingFaceTokenizer, read_template
from wholeturn.model.mistral import MistralTokenizer, find_mistral_file

Tokenizer = HuggingFaceTokenizer | MistralTokenizer


def load_tokenizer(source: ModelSource, folder: Path | None = None) -> Tokenizer:
    """Mistral's own file where there is one, unless the operator or a fine-tune brings a template."""
    folder = folder or model_folder(source)
    width = read_config(folder).get("vocab_size") or 0
    folder = tokenizer_folder(source, folder)
    mistral_file = find_mistral_file(folder)
    if source.tokenizer_mode == "mistral" and mistral_file is None:
        raise SetupError(f"--tokenizer-mode mistral needs a Tekken or SentencePiece file in {folder}")
    wants_template = source.chat_template is not None or source.tokenizer_mode in ("hf", "slow")
    if mistral_file and (
        source.tokenizer_mode == "mistral" or not (wants_template or _is_fine_tune(source, folder))
    ):
        return MistralTokenizer(mistral_file, width)
    return HuggingFaceTokenizer(folder, width, source.trust_remote_code)


def _is_fine_tune(source: ModelSource, folder: Path) -> bool:
    """vLLM's rule: Mistral's file counts only beside Mistral's weights. Fine-tunes carry it along unused."""
    return bool(read_template(folder)) and not has_mistral_weights(source, folder)
