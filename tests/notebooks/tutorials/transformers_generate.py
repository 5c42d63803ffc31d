# %%
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer, set_seed

set_seed(5)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", device_map="auto")
inputs = tokenizer(["The night was", "Go"], return_tensors="pt", padding=True).to(model.device)
first = model.generate(**inputs, max_new_tokens=4, return_dict_in_generate=True, output_scores=True)
streamer = TextStreamer(tokenizer, skip_prompt=True)
tokenizer.batch_decode(first.sequences, skip_special_tokens=True)

# %%
# %%time
mask = torch.cat([inputs.attention_mask, torch.ones_like(first.sequences[:, -4:])], 1)
more = model.generate(
    first.sequences, attention_mask=mask, past_key_values=first.past_key_values, max_new_tokens=3
)
print(tokenizer.batch_decode(more, skip_special_tokens=True), first.scores[0].max())
_ = model.generate(inputs.input_ids[:1], do_sample=True, max_new_tokens=5, streamer=streamer)
