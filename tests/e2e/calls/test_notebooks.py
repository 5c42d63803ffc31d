"""Notebooks that use proxies, in a real kernel. Cells are added to compare each with local code."""

import textwrap
from pathlib import Path

import nbformat
import pytest
from notebooks import NotebookClient, shown, text, widgets


def run(*added, example=None, tmp_path, **options):
    book = nbformat.v4.new_notebook()
    if example:
        book = nbformat.read(Path(__file__).parent / f"notebooks/{example}.ipynb", as_version=4)
    book.cells += [nbformat.v4.new_code_cell(textwrap.dedent(each).strip()) for each in added]
    resources = {"metadata": {"path": str(tmp_path)}}
    NotebookClient(book, kernel_name="python3", resources=resources, **options).execute()
    cells = [cell for cell in book.cells if cell.cell_type == "code"]
    return book, cells


@pytest.mark.slow
def test_fastai(tmp_path):
    _, cells = run(
        """
        def train(learn):
            learn.fine_tune(1)
            return list(map(float, learn.recorder.losses)), learn.get_preds()[0]

        set_seed(0); dls.train.rng.seed(0); learn = gpud.learner(make); there = train(learn)
        set_seed(0); dls.train.rng.seed(0); local = make(); here = train(local)
        assert there[0] == here[0] and torch.equal(there[1], here[1])
        assert learn.predict(files[0])[0] == local.predict(files[0])[0]
        """,
        "learn.lr_find(num_it=12)",
        """
        interps = [ClassificationInterpretation.from_learner(each) for each in (learn, local)]
        assert (interps[0].confusion_matrix() == interps[1].confusion_matrix()).all()
        interps[0].plot_top_losses(2)
        """,
        """
        class Count(Callback):
            batches = 0
            def after_batch(self): self.batches += 1

        @patch
        def size(self: Learner): return len(self.dls.train_ds)

        class Tag(str): pass

        @ToTensor
        def encodes(self, x: Tag): return "dispatched"

        assert gpud.apply(learn, lambda _: ToTensor()(Tag())) == "dispatched"
        defaults.lr = 0.123
        learn.add_cb(Count())
        learn.opt.hypers[0]["lr"] = 0.5
        assert learn.opt.hypers[0]["lr"] == 0.5 and type(learn.cbs) is L
        assert gpud.apply(learn, lambda _: defaults.lr) == 0.123
        learn.validate()
        assert (learn.size(), learn.count.batches) == (400, 4)
        learn.export("model.pkl")
        loaded = load_learner(path / "model.pkl")
        assert loaded.predict(files[0])[0] == learn.predict(files[0])[0]
        """,
        """
        from fastai.tabular.all import *
        from fastai.text.all import *

        frame = pd.DataFrame({"x": np.linspace(0, 1, 64), "text": ["a b a", "b b c"] * 32})
        frame["y"] = frame.x > 0.5

        def tabular():
            columns = {"y_names": "y", "cont_names": ["x"], "cat_names": []}
            dls = TabularDataLoaders.from_df(frame, **columns, y_block=CategoryBlock, bs=16)
            return tabular_learner(dls, layers=[8])

        def language():
            words = Tokenizer.from_df("text", tok=BaseTokenizer(), n_workers=0)
            block = DataBlock(TextBlock(words, is_lm=True, seq_len=4), get_x=ColReader("text"))
            config = awd_lstm_lm_config | {"emb_sz": 8, "n_hid": 8, "n_layers": 1}
            dls = block.dataloaders(frame, bs=4, num_workers=0)
            return language_model_learner(dls, AWD_LSTM, config, pretrained=False)

        for factory in (tabular, language):
            losses = []
            for build in (gpud.learner, lambda factory: factory()):
                set_seed(0)
                each = build(factory)
                each.fit(1)
                losses.append(list(map(float, each.recorder.losses)))
            assert losses[0] == losses[1] != []
        """,
        example="fastai",
        tmp_path=tmp_path,
    )
    assert "".join(shown(cells[2], "text/html")).count("<tr") >= 4
    assert "accuracy" in "".join(shown(cells[2], "text/html"))
    assert [len(shown(cells[at], "image/png")) for at in (3, 6, 7)] == [1, 1, 1]
    assert shown(cells[4], "text/html")[0].endswith(" s, verified")
    assert "SuggestedLRs" in text(cells[6])
    assert "gpud.Warning" not in "".join(map(text, cells[:5]))


@pytest.mark.slow
def test_cross_validation(tmp_path):
    book, cells = run(
        """
        torch.manual_seed(0); here = [score(n, data.get()) for n in range(2)]
        torch.manual_seed(0); assert [fold(n) for n in range(2)] == here
        assert (scores == cross_val_score(SVC(), digits.data, digits.target)).all()
        """,
        example="cross_validation",
        tmp_path=tmp_path,
    )
    assert float(text(cells[1]).split("accuracy ")[1].split("%")[0]) >= 95
    assert any(each.get("value") == each.get("max") == 5 for each in widgets(book))


@pytest.mark.slow
def test_lightning(tmp_path):
    book, cells = run(
        "L.seed_everything(0); local = Classifier(); fit(local); assert local.losses == losses",
        example="lightning",
        tmp_path=tmp_path,
    )
    for cell in (cells[1], cells[3]):
        assert len(shown(cell, "application/vnd.jupyter.widget-view+json")) == 1
    assert "Trainable params" in text(cells[1])
    assert text(cells[2]).startswith("Classifier(")
    assert widgets(book)


@pytest.mark.slow
def test_transformers(tmp_path):
    _, cells = run(
        """
        set_seed(0); local = make()
        assert local.train().training_loss == result.training_loss
        assert complete(local.model, "A worker") == text
        """,
        example="transformers",
        tmp_path=tmp_path,
    )
    assert "Training Loss" in "".join(shown(cells[1], "text/html"))
    assert "The GPU is " in text(cells[3])


@pytest.mark.slow
def test_optuna(tmp_path):
    _, cells = run(
        """
        facts = lambda study: [(t.params, t.state, t.intermediate_values) for t in study.trials]
        assert facts(study) == facts(search(objective))
        assert optuna.trial.TrialState.PRUNED in [t.state for t in study.trials]
        """,
        example="optuna",
        tmp_path=tmp_path,
    )
    assert "{'lr': " in text(cells[1])


def test_cells_behave_as_local_ones(tmp_path, no_torch):
    book, cells = run(
        """
        %load_ext gpud
        import gpud, inspect, math
        from IPython.display import HTML, clear_output, display
        from tqdm.auto import tqdm
        def area(r):
            return math.pi * r / r * r * r
        radius = 2
        """,
        "%%gpud shapes -i radius -o size\nsize = area(radius)\nprint('made')\nround(size)",
        "%%gpud shapes\nsize > 12",
        "%%gpud shapes\narea(0)",
        "%%gpud other\nradius",
        "print(round(size), gpud.isolated(lambda: inspect.getsource(area))())\n%gpud status",
        """
        def show():
            print("erased")
            clear_output()
            display(HTML("first"), display_id=True).update(HTML("second"))
            for _ in tqdm(range(7)): pass
        gpud.isolated(show)()
        """,
        """
        learn = gpud.learner(dict, name="table")
        print("setdefault" in dir(learn))
        learn
        """,
        "%gpud destroy shapes",
        """
        import os, signal
        def fit(table, kernel):
            table["weights"] = "kept"
            os.kill(kernel, signal.SIGINT)
            signal.pause()
        gpud.apply(learn, fit, os.getpid())
        """,
        "learn['weights']",
        """
        import matplotlib.pyplot as plt
        gpud.isolated(lambda: plt.plot([1]) and get_ipython() is not None)()
        """,
        tmp_path=tmp_path,
        allow_errors=True,
    )
    assert [text(cells[at]) for at in (0, 1, 2)] == ["", "made\n13", "True"]
    assert "math.pi * r / r" in "".join(cells[3].outputs[0].traceback)
    assert "add -i radius" in cells[4].outputs[0].evalue
    assert text(cells[5]).startswith("13 def area(r):")
    assert "<td>shapes</td>" in shown(cells[5], "text/html")[0]
    assert ("erased" in text(cells[6]), shown(cells[6], "text/html")) == (False, ["second"])
    assert any(each.get("value") == each.get("max") == 7 for each in widgets(book))
    assert text(cells[7]) == "True\n<gpud learner 'table': dict, on cpu>"
    assert text(cells[8]).endswith("verified")
    assert (cells[9].outputs[0].ename, text(cells[10])) == ("KeyboardInterrupt", "'kept'")
    assert (len(shown(cells[11], "image/png")), text(cells[11])[:4]) == (1, "True")
