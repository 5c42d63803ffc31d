# %%
import random
import string
import time

import numpy as np
import torch
from torch import nn
from tqdm import trange

random.seed(0)
np.random.seed(0)
torch.manual_seed(0)
torch.set_printoptions(precision=3, sci_mode=False)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.set_default_device(device)

with open("names.txt", "w") as f:
    f.write("ada\ngrace\nalan\nedsger\nbarbara\ndonald\nfrances\n")
names = open("names.txt").read().split()
letters = "." + string.ascii_lowercase
encode = lambda name: torch.tensor([letters.index(c) for c in f".{name}."])


class CharRNN(nn.Module):
    def __init__(self, size=16):
        super().__init__()
        self.embed = nn.Embedding(len(letters), size)
        self.lstm = nn.LSTM(size, size)
        self.out = nn.Linear(size, len(letters))

    def forward(self, line, hidden=None):
        output, hidden = self.lstm(self.embed(line), hidden)
        return self.out(output), hidden


rnn = CharRNN()
optimizer = torch.optim.AdamW(rnn.parameters(), 0.03)
start, all_losses = time.time(), []
for step in trange(20):
    line = encode(random.choice(names))
    output, hidden = rnn(line[:-1])
    loss = nn.functional.cross_entropy(output, line[1:])
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(rnn.parameters(), 3)
    optimizer.step()
    all_losses.append(loss.item())
np.round(all_losses[::4], 4)

# %%
for name in np.random.permutation(names):
    line = encode(name)
    hidden = tuple(each.detach() for each in hidden)
    output, hidden = rnn(line[:-1], hidden)
    optimizer.zero_grad()
    nn.functional.cross_entropy(output, line[1:]).backward()
    optimizer.step()
output[0]

# %% tags=["raises-exception"]
rnn(torch.ones(3, 1))


# %%
@torch.no_grad()
def sample():
    letter, hidden = torch.tensor([0]), None
    for _ in range(8):
        output, hidden = rnn(letter, hidden)
        letter = torch.multinomial(output[-1].softmax(0), 1)
        yield letters[letter]


["".join(sample()) for _ in range(3)], hidden[0], time.time() > start
