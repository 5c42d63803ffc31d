# %%
import copy
import os

import matplotlib.pyplot as plt
import timm
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from sklearn.datasets import load_digits
from torchvision import datasets, transforms

torch.backends.cudnn.benchmark = True
plt.ion()
torch.manual_seed(1)
digits = load_digits(n_class=2)
for n in range(64):
    folder = f"data/{'val' if n >= 48 else 'train'}/{digits.target[n]}"
    os.makedirs(folder, exist_ok=True)
    Image.fromarray((digits.images[n] * 15).astype("uint8")).save(f"{folder}/{n}.png")

augment = transforms.Compose(
    [transforms.RandomResizedCrop(32, (0.7, 1)), transforms.RandomHorizontalFlip()]
)
steps = {
    "train": transforms.Compose([augment, transforms.ToTensor()]),
    "val": transforms.Compose([transforms.Resize(32), transforms.ToTensor()]),
}
sets = {x: datasets.ImageFolder(f"data/{x}", steps[x]) for x in steps}
loaders = {x: torch.utils.data.DataLoader(sets[x], 16, shuffle=True, num_workers=2) for x in sets}
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

dataiter = iter(loaders["train"])
inputs, classes = next(dataiter)
plt.imshow(torchvision.utils.make_grid(inputs).permute(1, 2, 0))
sets["train"]

# %%
print(next(dataiter)[0].sum())
model = timm.create_model("resnet18.a1_in1k", pretrained=True)
for param in model.parameters():
    param.requires_grad = False
model.fc = torch.nn.Linear(model.fc.in_features, 2)
model = model.to(device)
optimizer = torch.optim.SGD(model.fc.parameters(), lr=0.01, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
activations = {}
hook = model.layer1.register_forward_hook(lambda m, i, o: activations.update(layer1=o.detach()))


def epoch():
    for phase in ["train", "val"]:
        model.train(phase == "train")
        total = 0.0
        for inputs, labels in loaders[phase]:
            optimizer.zero_grad()
            with torch.set_grad_enabled(phase == "train"):
                loss = F.cross_entropy(model(inputs.to(device)), labels.to(device))
            if phase == "train":
                loss.backward()
                optimizer.step()
            total += loss.item()
        print(f"{phase} loss: {total:.6f}, rate: {scheduler.get_last_lr()}")
    scheduler.step()


epoch()
best = copy.deepcopy(model.state_dict())

# %%
print([images.sum() for images, _ in dataiter])
epoch()
print(activations.pop("layer1").mean(), torch.backends.cudnn.benchmark)
hook.remove()
model.load_state_dict(best)
with torch.inference_mode():
    _, preds = torch.max(model(inputs.to(device)), 1)
preds, activations
