# %%
from fastai.vision.all import *
from sklearn.datasets import load_digits

set_seed(42, reproducible=True)
matplotlib.rc("image", cmap="Greys")
path, digits = Path("digits"), load_digits(n_class=3)
for i, (image, label) in enumerate(zip(digits.images[:80], digits.target)):
    (path / str(label)).mkdir(parents=True, exist_ok=True)
    Image.fromarray((image * 15).astype("uint8")).save(path / str(label) / f"{i}.png")

block = DataBlock(
    blocks=(ImageBlock, CategoryBlock),
    get_items=lambda path: get_image_files(path).sorted(),
    splitter=RandomSplitter(seed=42),
    get_y=parent_label,
    item_tfms=Resize(32),
    batch_tfms=aug_transforms(do_flip=False),
)
dls = block.dataloaders(path, bs=16, num_workers=2)
xb, yb = dls.one_batch()
img = PILImage.create(dls.items[0])
dls.show_batch(max_n=3, figsize=(4, 2))
xb.shape, yb

# %%
learn = vision_learner(
    dls, resnet18, pretrained=False, metrics=[error_rate, F1Score(average="macro")]
)
lrs = learn.lr_find(num_it=12)
learn.fit_one_cycle(1, 3e-3, cbs=SaveModelCallback())
lrs

# %%
learn.fit_one_cycle(1, slice(1e-4, 1e-3))
learn.recorder.plot_loss()
interp = ClassificationInterpretation.from_learner(learn)
interp.plot_confusion_matrix(figsize=(2, 2))
learn.predict(img)

# %%
interp.plot_top_losses(2, figsize=(4, 2))
learn.load("model")
preds, targets = learn.get_preds()
preds[:2], accuracy(preds, targets)
