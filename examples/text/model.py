"""A pretrained text encoder with a new classifier on top. It returns its own loss."""

from sklearn.metrics import f1_score
from transformers import AutoModelForSequenceClassification


def build(classes: int = 2, name: str = "sentence-transformers/all-MiniLM-L6-v2"):
    return AutoModelForSequenceClassification.from_pretrained(name, num_labels=classes)


def f1(logits, labels):
    return f1_score(labels, logits.argmax(1), average="macro")
