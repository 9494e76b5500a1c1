"""Train the small BPE tokenizer that the from-scratch comparisons use.

python experiments/tokenizer.py ../shared/data/pretrain runs/bpe-1024
"""

import json
import sys
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

EOS = "<|endoftext|>"


def main(data: Path, output: Path) -> None:
    files = sorted(data.glob("*.train.jsonl"))
    texts = (json.loads(line)["text"] for file in files for line in file.open())
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, 1024, special_tokens=[EOS], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=EOS).save_pretrained(output)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
