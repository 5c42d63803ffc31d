# %%
import numpy as np
import torch
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
    pipeline,
    set_seed,
)

set_seed(0)
checkpoint = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
texts = ["I loved it.", "What a waste of an evening.", "A small wonder!", "Dull and far too long."]
classifier = pipeline("sentiment-analysis", checkpoint)
classifier(texts[:2])

# %%
print(classifier(texts[2:]))
del classifier
tokenizer = AutoTokenizer.from_pretrained(checkpoint)
model = AutoModelForSequenceClassification.from_pretrained(checkpoint, n_layers=1)
model.distilbert.embeddings.requires_grad_(False)
dataset = [{**tokenizer(text), "label": 1 - i % 2} for i, text in enumerate(texts)]


def compute_metrics(prediction):
    logits, labels = prediction
    return {"accuracy": np.mean(logits.argmax(-1) == labels)}


args = TrainingArguments(
    "out",
    num_train_epochs=1,
    per_device_train_batch_size=2,
    eval_strategy="epoch",
    logging_steps=1,
    save_strategy="no",
)
trainer = Trainer(
    model,
    args,
    DataCollatorWithPadding(tokenizer),
    train_dataset=dataset,
    eval_dataset=dataset,
    compute_metrics=compute_metrics,
)
trainer.train().training_loss

# %%
print(trainer.train().training_loss, trainer.predict(dataset).predictions)
batch = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
with torch.no_grad():
    outputs = model(**batch)
outputs
