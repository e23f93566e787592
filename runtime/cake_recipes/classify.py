"""Text classification with RoBERTa or another encoder, from a base model or a classifier."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from datasets import ClassLabel, Dataset
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    EvalPrediction,
    Trainer,
    TrainingArguments,
)

from cake_planner.errors import CakeError
from cake_recipes.command import RecipeCommand
from cake_recipes.data import DatasetSplits, read_rows
from cake_recipes.settings import Positive, Recipe

MAX_LABELS = 10_000


class ClassifyRecipe(Recipe, kw_only=True):
    text_column: str = "text"
    context_column: str | None = None
    label_column: str = "label"
    max_length: Positive = 256


def build(recipe: ClassifyRecipe, arguments: TrainingArguments) -> Trainer:
    context = [recipe.context_column] if recipe.context_column else []
    rows = read_rows(recipe, [recipe.text_column, recipe.label_column], context)
    config = AutoConfig.from_pretrained(recipe.model, revision=recipe.model_revision)
    tokenizer = AutoTokenizer.from_pretrained(recipe.model, revision=recipe.model_revision)
    if recipe.max_length > tokenizer.model_max_length:
        raise CakeError(
            f"{recipe.model} takes a max_length of {tokenizer.model_max_length} at most"
        )
    known = [name for _, name in sorted((config.id2label or {}).items())]
    names, ids = number_labels(_labels(rows, recipe.label_column), known)
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}
    config.problem_type = "single_label_classification"

    def encode(part: Dataset) -> Dataset:
        feature = part.features[recipe.label_column]

        def tokenized(batch: dict[str, list[Any]]) -> dict[str, Any]:
            texts = (
                ["" if text is None else str(text) for text in batch[column]]
                for column in (*context, recipe.text_column)
            )
            inputs = tokenizer(*texts, truncation=True, max_length=recipe.max_length)
            labels = _label_values(batch[recipe.label_column], feature)
            return {**inputs, "labels": [ids[label] for label in labels]}

        return part.map(tokenized, batched=True, remove_columns=part.column_names)

    return Trainer(
        AutoModelForSequenceClassification.from_pretrained(
            recipe.model,
            revision=recipe.model_revision,
            config=config,
            dtype="float32",
            ignore_mismatched_sizes=True,
            use_kernels=False,  # By default, kernels would be downloaded from the Hub and run.
        ),
        arguments,
        train_dataset=encode(rows.train),
        eval_dataset=rows.held_out and encode(rows.held_out),
        processing_class=tokenizer,
        compute_metrics=scores,
    )


def number_labels(labels: Sequence[Any], known: Sequence[str]) -> tuple[list[str], dict[Any, int]]:
    """Returns the class names, and the class index of each label.

    An existing classifier keeps its classes if the labels are its class names or indices.
    """
    names = [str(label) for label in labels]
    if set(names) <= set(known):
        return list(known), {label: known.index(str(label)) for label in labels}
    if all(label in range(len(known)) for label in labels):
        return list(known), {label: int(label) for label in labels}
    return names, {label: i for i, label in enumerate(labels)}


def scores(prediction: EvalPrediction) -> dict[str, float]:
    """Accuracy, and the mean F1 of the labels that occur or were predicted."""
    predicted, truth = np.argmax(prediction.predictions, axis=-1), np.asarray(prediction.label_ids)
    f1 = [
        2
        * np.sum((predicted == label) & (truth == label))
        / np.sum([predicted == label, truth == label])
        for label in np.union1d(predicted, truth)
    ]
    return {"accuracy": float(np.mean(predicted == truth)), "macro_f1": float(np.mean(f1))}


def _labels(rows: DatasetSplits, column: str) -> list[Any]:
    def labels_of(part: Dataset) -> list[Any]:
        if not hasattr(feature := part.features[column], "dtype") or feature.dtype == "list":
            raise CakeError(f"the column {column!r} must hold one name or number in each row")
        return _label_values(sorted(part.unique(column)), feature)

    labels = labels_of(rows.train)
    if not 2 <= len(labels) <= MAX_LABELS:
        raise CakeError(
            f"the column {column!r} has {len(labels):,} different values, and a classifier needs "
            f"2 to {MAX_LABELS:,}; check label_column"
        )
    spellings: dict[str, Any] = {}
    for label in labels:
        if (other := spellings.setdefault(str(label).strip().casefold(), label)) != label:
            raise CakeError(f"the labels {other!r} and {label!r} look like one; spell them alike")
    if rows.held_out and (unseen := set(labels_of(rows.held_out)) - set(labels)):
        raise CakeError(f"no training row has the label {min(unseen)!r} of the evaluation rows")
    return labels


def _label_values(values: list[Any], feature: Any) -> list[Any]:
    if isinstance(feature, ClassLabel):
        return list(feature.int2str(values))
    # An empty row in a table turns its whole numbers into floats.
    return [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]


command = RecipeCommand(ClassifyRecipe, TrainingArguments, build)

if __name__ == "__main__":
    command.main()
