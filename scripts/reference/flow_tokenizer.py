"""A tiny byte-level BPE with Qwen's rules and whole tokens, and the texts that test a reader of it."""

import json
from pathlib import Path
from typing import Any

import tokenizers
import transformers

PAD = "<|endoftext|>"
SPECIAL = [PAD, "<|im_start|>", "<|im_end|>"]
THINKING = ["<think>", "</think>"]
# Each of these words becomes one token, as in Qwen's own vocabulary, since Krea 2 counts its template's tokens.
WORDS = [
    "system\nuser\nassistant\n\n",
    "Describe the image by detailing the color, shape, size, texture, quantity, text,",
    " spatial relationships of the objects and background:",
    "a red star, a blue ring on a green café's sign",
]
# These come first. Most join what Qwen's rules keep apart, so a wrong split gives other tokens.
TRAPS = ["2 0", "2 6", "Ġ 2", "3 p", "Ġ Ġ", ", Ġ", "s '", "' S", "' l", "S Ġ", "Ġ Ċ", "! Ċ", "č Ċ", "_ h", "Ġ (", ") ,"]
TEMPLATE = (
    "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"
    "{% if not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
)
CASES = [
    "",
    " ",
    "a red star",
    "A RED Star",
    "caf\u00e9",
    "cafe\u0301",
    "\u212b \ufb01 \u1112\u1161\u11ab",
    "2026 at 3pm, 20.26 \u0662\u0660 \u00bd",
    "  a   red    star  ",
    "a\u00a0red\u3000 star\t\t2",
    "a \n\n  red!\r\nstar\n",
    "stars' IT'S we'll 'sign 'll",
    "long_hair, (masterpiece), ((a))",
    '"東京" \U0001f431 नमस्ते',
    "<|im_start|>user\na red star<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    "a <|endoftext|> star <|im_end| <think",
]


def qwen_tokenizer() -> Any:
    learner = transformers.Qwen2Tokenizer().backend_tokenizer
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    learner.train_from_iterator(WORDS, tokenizers.trainers.BpeTrainer(show_progress=False))
    learned = json.loads(learner.to_str())["model"]["merges"]
    merges = [(left, right) for left, right in [*map(str.split, TRAPS), *learned]]
    pieces = dict.fromkeys([*sorted(alphabet), *map("".join, merges)])
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)}, merges=merges, chat_template=TEMPLATE
    )
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in THINKING])
    return tokenizer


def save(tokenizer: Any, folder: Path, in_one_file: bool) -> None:
    """Published folders have `tokenizer.json`, or else `vocab.json` and `merges.txt`."""
    folder.mkdir()
    if in_one_file:
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    else:
        tokenizer.backend_tokenizer.model.save(str(folder))
    added = {index: token.__getstate__() for index, token in tokenizer.added_tokens_decoder.items()}
    config = {"tokenizer_class": "Qwen2Tokenizer", "pad_token": PAD, "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_cases(folder: Path, path: Path) -> None:
    """Each case with the ids that transformers gives it, after reading the tokenizer from `folder`."""
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(folder)
    lines = [json.dumps([text, tokenizer(text).input_ids]) for text in CASES]
    path.write_text("[\n" + ",\n".join(lines) + "\n]\n")
