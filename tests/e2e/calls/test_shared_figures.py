"""A figure is one figure, whether a call reaches it through pyplot, an argument or a result."""

import os

import pytest
from support import script

pytestmark = pytest.mark.usefixtures("no_torch")

PRELUDE = """
        import threading
        import matplotlib.pyplot as plt
        from matplotlib.figure import Figure
        class Painter:
            def keep(self, axes): self.axes = axes
            def add(self): self.axes.plot([0, 1])
            def title(self): return self.axes.get_title()
            def both(self, axes): axes.plot([1, 2]), plt.title("both"), plt.tight_layout()
            def current(self): plt.plot([3, 4])
            def select(self, axes): plt.sca(axes), plt.plot([5])
            def new(self):
                figure, axes = plt.subplots()
                axes.plot([1])
                return figure, axes
            def collect(self, found): found.append(plt.subplots()[1])
            def limit(self, image): image.set_clim(0, 5)
            def close(self, figure): plt.close(figure)
            def meanwhile(self, change): change(), self.add()
"""


def run(source):
    return script(PRELUDE + source, env=os.environ | {"MPLBACKEND": "agg"})


def test_arguments_results_and_kept_axes_are_parts_of_the_callers_figure():
    source = """
        def draw(painter, once, park):
            figure, axes = plt.subplots()
            painter.both(axes), painter.current(), once(Painter.both)(None, axes)
            yield len(axes.lines), axes.get_title(), plt.get_fignums()
            _, made = painter.new()
            plt.xlabel("x"), made.set_title("made")
            yield plt.gca().get_title(), plt.gca().get_xlabel(), made.get_xlabel()
            other, made = once(Painter.new)(None)
            yield other is plt.gcf(), made is plt.gca(), plt.get_fignums()
            painter.select(axes), painter.close(other)
            yield plt.gca() is axes, len(axes.lines), plt.get_fignums()
            painter.collect(found := [])
            yield found == [plt.gca()]
            for kept, pauses in ((Figure().subplots(), [int]), (axes, [int, park])):
                painter.keep(kept)
                for pause in pauses:
                    pause(), kept.set_title("mine"), kept.plot([2]), painter.add()
                    yield len(kept.lines), kept.get_title(), painter.title(), plt.get_fignums()
            (thread := threading.Thread(target=painter.add)).start(), thread.join()
            yield len(kept.lines)
            bar = figure.colorbar(image := axes.imshow([[1, 2]]))
            painter.limit(image)
            yield image.get_clim(), bar.ax.get_ylim()
            plt.close("all")
        learn = gpud.learner(Painter)
        there = list(draw(learn, gpud.isolated, learn.purge))
        here = list(draw(Painter(), lambda function: function, int))
        assert there == here, (there, here)
        print(len(there))
    """
    assert run(source) == "10\n"


def test_a_change_on_both_sides_is_refused_and_a_pool_has_copies():
    source = """
        learn, axes = gpud.learner(Painter), plt.gca()
        learn.keep(axes)
        try: learn.meanwhile(gpud.ref(lambda: axes.set_title("mine") and None))
        except gpud.Conflict: print("refused")
        learn.add()
        with gpud.Executor(1) as pool:
            print(pool.submit(lambda axes: len(axes.plot([1]) and axes.lines), axes).result())
        print(axes.get_title(), len(axes.lines))
    """
    assert run(source) == "refused\n2\nmine 1\n"


def test_an_artist_that_is_in_no_figure_is_one_artist():
    source = """
        from matplotlib.patches import Rectangle
        def draw(painter):
            patch, (_, axes) = Rectangle((0, 0), 1, 1), plt.subplots()
            painter.kept = patch
            call(painter, lambda own: own.kept.set_width(2))
            patch.set_height(3)
            yield patch.get_width(), call(painter, lambda own: own.kept.get_height())
            call(painter, lambda own, axes: axes.add_patch(own.kept) and None, axes)
            yield [each.get_bbox().bounds for each in axes.patches]
        call = lambda own, function, *args: function(own, *args)
        local, call = list(draw(Painter())), gpud.apply
        assert list(draw(gpud.learner(Painter))) == local
    """
    run(source)
