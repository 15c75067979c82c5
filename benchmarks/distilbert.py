"""Table 2 of the shared-factor paper, on DistilBERT with SST-2: R-Adam beside Adam.

As in the paper, the attention of the first two and the last two blocks stays dense. The dense
matrices are frozen, so the optimisers differ in nearly all that is trained: the Tucker layers. The
loss is on the labels, and on the original's outputs of the last three blocks.
"""

import copy
import csv
import statistics
from functools import cache

import harness
import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tenfold import nn

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH_SIZE, STEP_COUNT, VALIDATION_BATCH_COUNT = 16, 100, 16
# Shorter training phrases are fragments, which exercise attention little; longer ones cost more.
WORD_COUNTS = range(8, 21)
# Shared ranks that give about 1,000 and 2,200 parameters a layer.
RANKS = (4, 8)
# Each optimiser, and the learning rate at which its search starts.
OPTIMISERS = {"R-Adam": (nn.RiemannianAdam, 0.5), "Adam": (torch.optim.Adam, 0.03)}
RATE_FACTOR, VECTOR_LEARNING_RATE = 3, 1e-3
SEEDS = (0, 1, 2)


class PrecomputedEmbeddings(torch.nn.Module):
    def forward(self, input_ids, inputs_embeds, position_ids):
        return inputs_embeds


@cache
def load_original():
    return AutoModelForSequenceClassification.from_pretrained(NAME).eval().requires_grad_(False)


@cache
def load_batches(split, batch_count=None):
    """Pairs of the third block's inputs and the original's outputs."""
    with harness.get_data_path(f"sst2/{split}.tsv").open(encoding="utf-8") as stream:
        rows = list(csv.DictReader(stream, delimiter="\t", quoting=csv.QUOTE_NONE))
    if batch_count:
        rows = [row for row in rows if len(row["sentence"].split()) in WORD_COUNTS]
        rows = np.random.default_rng(0).permutation(rows)[: batch_count * BATCH_SIZE].tolist()
    tokenizer, batches = AutoTokenizer.from_pretrained(NAME), []
    rows.sort(key=lambda row: len(tokenizer.tokenize(row["sentence"])))
    for start in range(0, len(rows), BATCH_SIZE):
        batch_rows = rows[start : start + BATCH_SIZE]
        tokens = tokenizer(
            [row["sentence"] for row in batch_rows], padding=True, return_tensors="pt"
        )
        outputs = load_original()(**tokens, output_hidden_states=True)
        inputs = {
            "inputs_embeds": outputs.hidden_states[2],
            "attention_mask": tokens["attention_mask"],
            "labels": torch.tensor([int(row["label"]) for row in batch_rows]),
        }
        batches.append((inputs, outputs))
    return batches


def create_compressed_model(rank):
    """The model from its third block on, with Tucker attention in its first two blocks."""
    model = copy.deepcopy(load_original())
    model.distilbert.embeddings = PrecomputedEmbeddings()
    blocks = model.distilbert.transformer.layer = model.distilbert.transformer.layer[2:]
    for block in blocks[:2]:
        for name in ("q_lin", "k_lin", "v_lin", "out_lin"):
            dense = getattr(block.attention, name)
            layer = nn.TuckerLinear.from_linear(dense, (rank, rank, 3), shared=True)
            setattr(block.attention, name, layer)
    return model


def compute_loss(model, inputs, expected):
    actual = model(**inputs, output_hidden_states=True)
    is_token, loss = inputs["attention_mask"].bool(), actual.loss
    for state, target in zip(actual.hidden_states[-3:], expected.hidden_states[-3:], strict=True):
        loss = loss + (state - target)[is_token].square().mean() / target[is_token].square().mean()
    return loss


def tune_model(rank, optimiser_type, learning_rate, seed):
    """A compressed model after `STEP_COUNT` steps; `seed` orders the batches."""
    model, batches = create_compressed_model(rank), load_batches("train", STEP_COUNT)
    arrays = [p for m in model.modules() if isinstance(m, nn.TuckerLinear) for p in m.arrays]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    for parameter in (*arrays, *vectors):
        parameter.requires_grad_()
    optimiser = optimiser_type(
        [{"params": arrays, "lr": learning_rate}, {"params": vectors, "lr": VECTOR_LEARNING_RATE}]
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / 10, 1 - step / STEP_COUNT)
    )
    for index in np.random.default_rng(seed).permutation(STEP_COUNT):
        optimiser.zero_grad()
        compute_loss(model, *batches[index]).backward()
        optimiser.step()
        scheduler.step()
    return model.requires_grad_(False)


def search_learning_rate(rank, optimiser_type, initial_rate):
    """The rate whose two neighbours have a higher validation loss, that loss, and its model."""
    batches = load_batches("valid", VALIDATION_BATCH_COUNT)

    @cache
    def run_trial(exponent):
        rate = initial_rate * RATE_FACTOR**exponent
        model = tune_model(rank, optimiser_type, rate, SEEDS[0])
        return rate, statistics.mean(float(compute_loss(model, *b)) for b in batches), model

    exponent = 0
    for direction in (1, -1):
        while run_trial(exponent + direction)[1] < run_trial(exponent)[1]:
            exponent += direction
    return run_trial(exponent)


def compute_test_accuracy(model=None):
    """The accuracy of a compressed model, or of the original."""
    is_correct = [
        (outputs if model is None else model(**inputs)).logits.argmax(1) == inputs["labels"]
        for inputs, outputs in load_batches("test")
    ]
    return torch.cat(is_correct).float().mean().item()


def measure_optimisers():
    harness.print_header(
        "parameters a layer", "optimiser", "learning rate", "validation loss", "accuracies", "mean"
    )
    harness.print_row(768 * 768, "", "", "", "", f"{compute_test_accuracy():.1%}")
    for rank in RANKS:
        untuned = create_compressed_model(rank)
        count = untuned.distilbert.transformer.layer[0].attention.q_lin.model.n_params
        harness.print_row(count, "none", "", "", "", f"{compute_test_accuracy(untuned):.1%}")
        for name, (optimiser_type, initial_rate) in OPTIMISERS.items():
            rate, loss, model = search_learning_rate(rank, optimiser_type, initial_rate)
            models = [model, *(tune_model(rank, optimiser_type, rate, seed) for seed in SEEDS[1:])]
            accuracies = list(map(compute_test_accuracy, models))
            listed = ", ".join(f"{accuracy:.1%}" for accuracy in accuracies)
            harness.print_row(count, name, rate, loss, listed, f"{statistics.mean(accuracies):.1%}")


if __name__ == "__main__":
    harness.run_benchmarks(measure_optimisers)
