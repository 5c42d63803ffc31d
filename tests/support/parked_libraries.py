"""Learners made of libraries' models: real pretrained ones, or tiny ones of the same classes.

Each `step` returns bits that depend on every step before it.
"""

import hashlib

import torch

TEXTS = ["The cat sat on the mat.", "A GPU holds on to its memory."]


def bits(*tensors):
    raw = (each.detach().cpu().contiguous().view(-1).view(torch.uint8) for each in tensors)
    return [hashlib.sha256(each.numpy()).hexdigest() for each in raw]


def gpt(is_real):
    from transformers import GPT2Config, GPT2LMHeadModel

    if is_real:
        return GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, **ends))


class LanguageModel:
    def __init__(self, is_real, device, folder):
        self.model = gpt(is_real).to(device).eval()
        self.ids, self.cache = torch.tensor([[1, 2, 3]], device=device), None

    @torch.no_grad()
    def step(self):
        out = self.model(self.ids, past_key_values=self.cache, output_hidden_states=True)
        self.cache = out.past_key_values
        made = self.model.generate(self.ids, max_new_tokens=2, do_sample=True, pad_token_id=0)
        self.ids = made[:, -1:]
        return bits(out.logits, made, *out.hidden_states)


class SentenceEncoder:
    def __init__(self, is_real, device, folder):
        from sentence_transformers import SentenceTransformer
        from transformers import BertConfig, BertModel, BertTokenizerFast

        name = "sentence-transformers/all-MiniLM-L6-v2" if is_real else str(folder)
        if not is_real:
            words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "a", "gpu"]
            BertTokenizerFast(vocab={w: n for n, w in enumerate(words)}).save_pretrained(name)
            sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
            BertModel(
                BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
            ).save_pretrained(name)
        self.model, self.texts = SentenceTransformer(name, device=device), list(TEXTS)

    def step(self):
        self.texts.append(" ".join(self.texts))
        return bits(self.model.encode(self.texts, convert_to_tensor=True))


class ImageModel:
    def __init__(self, is_real, device, folder):
        import timm.optim

        tiny = {} if is_real else {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8)}
        self.model = timm.create_model("resnet18.a1_in1k", pretrained=is_real, **tiny).to(device)
        self.optimizer = timm.optim.create_optimizer_v2(self.model, "adamw", lr=1e-3)
        self.device = device

    def step(self):
        logits = self.model(torch.rand(2, 3, 64, 64).to(self.device))
        logits.square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return bits(logits, self.model.bn1.running_mean, self.model.conv1.weight)


class LoraTrainer:
    def __init__(self, is_real, device, folder):
        import peft
        from transformers import Trainer, TrainingArguments

        lora = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM", fan_in_fan_out=True)
        rows = [{"input_ids": each, "labels": each} for each in torch.randint(50, (8, 6)).tolist()]
        options = TrainingArguments(
            str(folder),
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_steps=1,
            learning_rate=1e-2,
            bf16=True,
            use_cpu=device == "cpu",
            save_strategy="no",
            report_to=[],
        )
        self.trainer = Trainer(peft.get_peft_model(gpt(is_real), lora), options, train_dataset=rows)

    def step(self):
        loss = self.trainer.train().training_loss
        return loss, bits(*(each for each in self.trainer.model.parameters() if each.requires_grad))


LEARNERS = [LanguageModel, SentenceEncoder, ImageModel, LoraTrainer]


class Together:
    """One learner for all, since each parking imports the libraries twice."""

    def __init__(self, *arguments):
        self.learners = [cls(*arguments) for cls in LEARNERS]

    def step(self):
        return [each.step() for each in self.learners]


def steps(cls, is_real, device, folder, parks):
    import gpud

    found = []
    with gpud.learner(cls, is_real, device, folder, device=device, seed=0) as learn:
        for step in range(3):
            if parks and step:
                gpud.park(learn)
            found.append(learn.step())
    return found
