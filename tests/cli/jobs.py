"""Files for `fusedops compare` to read, and jobs that are prepared but not trained."""

import argparse
import json

import tokenizers
import torch
import transformers

from fusedops.cli import options, sources, workload

SHORT = ["--steps", "4", "--batch-size", "2", "--seq-len", "16"]
BRIEF = ["--steps", "2", "--batch-size", "2", "--seq-len", "16"]
WORDS = ["?", "<s>", "</s>", "system", "user", "assistant", "a", "b", "c", "tool"]
TEMPLATE = (
    "{% for each in tools or [] %}{{ each.name }} {% endfor %}"
    "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def save_tokenizer(folder, template=TEMPLATE):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", chat_template=template)
    tokenizer.save_pretrained(folder)


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def save_records(path, *records):
    path.write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records), encoding="utf-8")
    return path


def save_uneven(folder):
    """Two records, so that every batch of two has padding."""
    return save_records(folder / "uneven.jsonl", {"text": "a b c " * 5}, {"text": "c b a"})


def prepared(*arguments):
    parser = argparse.ArgumentParser()
    options.add_arguments(parser)
    args = parser.parse_args(map(str, arguments))
    return workload.prepare(args, sources.find(args.model), torch.device("cpu"))
