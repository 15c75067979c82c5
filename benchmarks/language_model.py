"""distilgpt2 at `ratio=1.25, bits=8`, saved and reloaded.

It is calibrated on sentences of SST-2's training split. Perplexity is measured on its test split,
and on a text of another domain: the Python language reference that ships with the interpreter.
"""

import csv
import math
import tempfile
import time
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import harness
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tenfold import nn

NAME = "distilbert/distilgpt2"
SEQUENCE_LENGTH, BATCH_SIZE = 128, 2
CALIBRATION_TOKEN_COUNT, TEST_TOKEN_COUNT = 4096, 4096
# Most training phrases are fragments; these are whole sentences.
MIN_WORD_COUNT = 15


@cache
def load_model():
    return AutoModelForCausalLM.from_pretrained(NAME).eval()


def read_sentences(split):
    with harness.get_data_path(f"sst2/{split}.tsv").open(encoding="utf-8") as stream:
        rows = csv.DictReader(stream, delimiter="\t", quoting=csv.QUOTE_NONE)
        sentences = [row["sentence"].strip() for row in rows]
    return " ".join(s for s in sentences if len(s.split()) >= MIN_WORD_COUNT and s.endswith("."))


def create_batches(text, token_count):
    token_ids = AutoTokenizer.from_pretrained(NAME)(
        text[: 10 * token_count], verbose=False
    ).input_ids
    return torch.tensor(token_ids[:token_count]).view(-1, SEQUENCE_LENGTH).split(BATCH_SIZE)


@torch.no_grad()
def compute_perplexity(model, batches):
    return math.exp(sum(model(x, labels=x).loss.item() for x in batches) / len(batches))


def compare_with_original(**options):
    reference = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    test_sets = [create_batches(t, TEST_TOKEN_COUNT) for t in (read_sentences("test"), reference)]
    batches = create_batches(read_sentences("train"), CALIBRATION_TOKEN_COUNT)
    start = time.process_time()
    compressed, report = nn.compress(load_model(), calibration=batches, **options)
    seconds = time.process_time() - start
    print(report)
    harness.print_header("model", "file MB", "CPU seconds", "perplexity, SST-2", "Python reference")
    for name, model, cost in (("original", load_model(), 0), (options, compressed, seconds)):
        with tempfile.TemporaryDirectory() as directory:
            nn.save_pretrained(model, directory)
            megabytes = Path(directory, "model.safetensors").stat().st_size / 1e6
            loaded = nn.from_pretrained(directory)
        perplexities = (compute_perplexity(loaded, test_set) for test_set in test_sets)
        harness.print_row(name, megabytes, round(cost), *perplexities)


def measure_factorized():
    compare_with_original(ratio=1.25, bits=8)


def measure_int8_alone():
    compare_with_original(bits=8)


if __name__ == "__main__":
    harness.run_benchmarks(measure_factorized, measure_int8_alone)
