"""Texts in a CSV file with the columns `text` and `label`. A fifth are kept for validation.

The sentences in reviews.csv were written by a language model, and are model-labelled.
"""

from pathlib import Path

import pandas
import torch
from torch.utils.data import DataLoader, random_split
from transformers import AutoTokenizer

REVIEWS = Path(__file__).with_name("reviews.csv")
NAME = "sentence-transformers/all-MiniLM-L6-v2"


def train(file: Path = REVIEWS, name: str = NAME, batch_size: int = 8):
    return loader(split(file)[0], name, batch_size, shuffle=True)


def valid(file: Path = REVIEWS, name: str = NAME, batch_size: int = 8):
    return loader(split(file)[1], name, batch_size)


def every(file: Path = REVIEWS, name: str = NAME, batch_size: int = 8):
    """All texts in the file's order, for predictions. It needs no labels."""
    return loader([(text, None) for text in read(file, "text")["text"]], name, batch_size)


def read(file, *columns):
    # Spreadsheets also save with semicolons or tabs.
    with open(file, encoding="utf-8") as lines:
        separator = max(",;\t", key=lines.readline().count)
    table = pandas.read_csv(file, sep=separator, dtype=str, keep_default_na=False, index_col=False)
    table = table.rename(columns=lambda column: column.strip().lower())
    if not set(columns) <= set(table):
        raise ValueError(f"the first line of {file} must be {','.join(columns)}: {list(table)}")
    table = table[list(columns)].map(str.strip)
    return table[table.ne("").any(axis=1)]


def split(file):
    """Classes are numbered in the alphabetical order of their labels."""
    table = read(file, "text", "label")
    if not all(table["label"]):
        raise ValueError(f"in {file}, {table['text'][table['label'] == ''].iloc[0]!r} has no label")
    numbers, _ = pandas.factorize(table["label"].str.normalize("NFKC").str.lower(), sort=True)
    examples = list(zip(table["text"], numbers.tolist(), strict=True))
    return random_split(examples, [0.8, 0.2], torch.Generator().manual_seed(0))


def loader(examples, name, batch_size, shuffle=False):
    tokenizer = AutoTokenizer.from_pretrained(name)

    def collate(pairs):
        texts, labels = zip(*pairs, strict=True)
        batch = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        return {**batch} if None in labels else {**batch, "labels": torch.tensor(labels)}

    return DataLoader(examples, batch_size, shuffle, collate_fn=collate)
