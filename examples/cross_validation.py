"""Five-fold cross-validation of a small convolutional net, with a worker for each fold."""

import gpud
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold
from torch import nn


class Trainer:
    """An ordinary class that knows nothing of gpud."""

    def __init__(self, data: tuple[torch.Tensor, torch.Tensor], rows: torch.Tensor) -> None:
        torch.manual_seed(0)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.images, self.labels = (each[rows].to(self.device) for each in data)
        self.model = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
        ).to(self.device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=3e-3)

    def fit(self, epochs: int) -> None:
        self.model.train()
        for epoch in range(1, epochs + 1):
            losses = []
            for batch in torch.randperm(len(self.labels)).split(64):
                loss = nn.functional.cross_entropy(
                    self.model(self.images[batch]), self.labels[batch]
                )
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                losses.append(loss.item())
            print(f"  epoch {epoch}: loss {sum(losses) / len(losses):.3f}")

    @torch.no_grad()
    def predict(self, images: torch.Tensor) -> torch.Tensor:
        return self.model.eval()(images.to(self.device)).argmax(dim=1)


def main() -> None:
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.target)
    data = gpud.share((images, labels))  # copied once, for all five workers

    accuracies, receipts = [], []
    folds = StratifiedKFold(5, shuffle=True, random_state=0).split(digits.data, digits.target)
    for fold, (train, test) in enumerate(folds, 1):
        learn = gpud.learner(Trainer, data, torch.tensor(train))
        print(f"fold {fold}, on {learn.device}")
        learn.fit(epochs=5)
        accuracies.append((learn.predict(images[test]) == labels[test]).float().mean().item())
        receipts.append(learn.destroy())
        print(f"  accuracy {accuracies[-1]:.1%}; {receipts[-1]}")

    verified = sum(receipt.verified for receipt in receipts)
    print(
        f"mean accuracy {sum(accuracies) / len(accuracies):.1%}; {verified} of 5 receipts verified"
    )


if __name__ == "__main__":
    main()
