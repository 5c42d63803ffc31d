# %%
# %matplotlib inline
import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split
from torch.utils.tensorboard import SummaryWriter
from tqdm.auto import tqdm


class Digits(Dataset):
    def __init__(self, transform):
        self.images, self.labels = load_digits(return_X_y=True)
        self.transform = transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, i):
        return self.transform(torch.tensor(self.images[i]).float().view(1, 8, 8)), self.labels[i]


torch.manual_seed(42)
data = Digits(lambda image: image / 16 + 0.01 * torch.randn_like(image))
train_data, test_data = random_split(data, [0.8, 0.2])
train_loader = DataLoader(train_data, batch_size=64, shuffle=True, num_workers=2)
test_loader = DataLoader(test_data, batch_size=64)

for X, y in test_loader:
    print(f"Shape of X: {X.shape}, shape of y: {y.shape} {y.dtype}")
    break

images, labels = next(iter(train_loader))
figure, axes = plt.subplots(1, 4, figsize=(6, 2))
for ax, image, label in zip(axes, images, labels):
    ax.imshow(image.squeeze(), cmap="gray")
    ax.set_title(int(label))
plt.show()

# %%
device = torch.accelerator.current_accelerator().type if torch.cuda.is_available() else "cpu"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10)
        )

    def forward(self, x):
        return self.layers(x)


model = Net().to(device)
loss_fn = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
history, writer = [], SummaryWriter("runs/digits")
for X, y in (bar := tqdm(train_loader)):
    X, y = X.to(device), y.to(device)
    pred = model(X)
    loss = loss_fn(pred, y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    history.append(loss.item())
    writer.add_scalar("loss", loss, len(history))
    bar.set_description(f"loss {loss:.3f}")
model

# %%
# %%time
for epoch in tqdm(range(2)):
    for X, y in train_loader:
        loss = loss_fn(model(X.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(loss.item())
    writer.add_scalar("loss", loss, len(history))
    print(f"epoch {epoch}: loss {loss.item():>7f}")
writer.close()
plt.plot(history)
torch.save(model.state_dict(), "model.pth")

# %%
model = Net().to(device)
print(model.load_state_dict(torch.load("model.pth")))
model.eval()
with torch.no_grad():
    correct = sum((model(X.to(device)).argmax(1).cpu() == y).sum() for X, y in test_loader)
print(f"Accuracy: {100 * correct / len(test_data):>0.1f}%")
print([(e.step, e.value) for e in EventAccumulator("runs/digits").Reload().Scalars("loss")][-4:])
figure
