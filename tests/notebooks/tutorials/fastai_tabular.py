# %%
from fastai.collab import *
from fastai.tabular.all import *
from sklearn.datasets import load_wine

set_seed(7)
pd.options.display.max_columns = 6
df = load_wine(as_frame=True).frame
df["strength"] = pd.cut(df.alcohol, 3, labels=["light", "medium", "strong"])
df.loc[::9, "ash"] = np.nan
to = TabularPandas(
    df,
    procs=[Categorify, FillMissing, Normalize],
    cat_names=["strength"],
    cont_names=["ash", "hue", "proline"],
    y_names="target",
    y_block=CategoryBlock(),
    splits=RandomSplitter(0.2)(range_of(df)),
)
dls = to.dataloaders(bs=32)
dls.show_batch(max_n=3)
learn = tabular_learner(dls, layers=[16], metrics=accuracy)
learn.fit_one_cycle(2, 1e-2)
df.head()

# %%
learn.fit(1)
row, clas, probs = learn.predict(df.iloc[1])
row.show()
learn.export("wine.pkl")

ratings = pd.DataFrame(np.random.randint(1, 6, (200, 3)), columns=["user", "film", "rating"])
films = collab_learner(CollabDataLoaders.from_df(ratings, bs=32), n_factors=4, y_range=(0, 5.5))
films.fit_one_cycle(1, 5e-3, wd=0.1)
clas, probs

# %%
films.fit_one_cycle(1, 5e-3, wd=0.1)
films.show_results(max_n=3)
dl = learn.dls.test_dl(df.drop(columns="target").head(3))
print(learn.get_preds(dl=dl))
df.describe()
