"""Prompts, the debugger, figures and widgets of a worker belong to its caller."""

import os
import signal
import textwrap

import nbformat
import pytest
from notebooks import NotebookClient, shown, text
from support import PATIENCE, eventually, finish, is_gone, script, start_script

pytestmark = pytest.mark.usefixtures("no_torch")


def test_prompts_and_the_debugger_ask_the_caller():
    source = """
        import getpass
        def ask(_): return input("name? "), sys.stdin.readline(), getpass.getpass()
        def debug(_):
            hidden = 6 * 7
            breakpoint()
            return hidden
        learn = gpud.learner(dict)
        print(gpud.apply(learn, ask), input())
        print(gpud.apply(learn, debug))
        try: gpud.apply(learn, debug)
        except Exception as error: print(type(error).__name__)
        learn.purge()
        print(gpud.apply(learn, lambda _: (input(), sys.gettrace())))
        try: gpud.apply(learn, lambda _: input())
        except EOFError: print("the end")
    """
    client = start_script(source)
    # The second `next` steps out of the call.
    out, err = client.communicate("a\nb\nc\nd\np hidden + 1\nnext\nnext\nquit\ne\n", PATIENCE)
    assert out.startswith("name? ('a', 'b\\n', 'c') d\n"), err
    for part in ("(Pdb) 43\n", "(Pdb) 42\n", "BdbQuit\n('e', None)\nthe end\n"):
        assert part in out, out + err


def test_ctrl_c_stops_a_shell_command(fifo):
    source = """
        import os
        learn = gpud.learner(dict)
        command = f"sh -c 'echo $$ > {sys.argv[1]}; exec sleep 999'; sleep 999"
        try: gpud.apply(learn, lambda _: os.system(command))
        except KeyboardInterrupt: print(gpud.apply(learn, lambda _: os.system("exit 3")))
        input()
    """
    client = start_script(source, fifo)
    sleeper = int(fifo.read_text())
    os.kill(client.pid, signal.SIGINT)
    assert client.stdout.readline() == f"{3 << 8}\n"
    eventually(lambda: is_gone(sleeper))
    client.stdin.write("\n")
    finish(client)


def test_a_figure_is_the_same_as_local_code_would_draw():
    source = """
        import io, threading, zlib
        import matplotlib.pyplot as plt
        class Recorder:
            def plot(self, n): plt.plot([1, n], label=str(n))
            def panels(self):
                self.figure, self.axes = plt.subplots(1, 2, sharey=True)
                self.figure.colorbar(self.axes[0].imshow([[1, 2], [3, 4]]))
            def add(self): self.axes[1].plot([0, 1])
            def save(self): return picture()
            def close(self): plt.close()
            def unpicklable(self): plt.plot([1, 2])[0].lock = threading.Lock()
        def picture(figure=plt):
            figure.savefig(file := io.BytesIO(), format="rgba")
            return zlib.crc32(file.getvalue())
        def draw(recorder, park):
            recorder.plot(2), plt.title("mine"), recorder.plot(3), plt.legend()
            yield picture(), recorder.save()
            plt.close()
            figure, axes = plt.subplots(figsize=(3, 2))
            recorder.plot(4), axes.set_xlabel("x")
            yield picture(figure), plt.get_fignums()
            recorder.panels(), recorder.add()
            yield picture(), recorder.save(), plt.get_fignums()
            recorder.close()
            yield picture(), plt.get_fignums()
            plt.close("all")
            recorder.plot(5), park(), recorder.plot(6)
            yield picture(), plt.get_fignums()
            plt.close("all")
        learn = gpud.learner(Recorder)
        there, here = list(draw(learn, learn.purge)), list(draw(Recorder(), int))
        assert there == here, (there, here)
        learn.unpicklable()
        print(len(plt.gca().images), gpud.apply(learn, lambda _: len(plt.gca().lines)))
    """
    assert script(source, env=os.environ | {"MPLBACKEND": "agg"}) == "1 1\n"


def test_a_notebook_saves_a_figure_shows_it_once_and_passes_on_clicks(tmp_path):
    cells = [
        """
        import comm, gpud, ipywidgets, matplotlib.pyplot as plt
        class Panel:
            def plot(self): plt.plot([1, 2])
            def show(self):
                self.clicks, self.button = 0, ipywidgets.Button()
                self.button.on_click(self.count)
                return self.button.model_id
            def count(self, _): self.clicks += 1
        learn = gpud.learner(Panel)
        """,
        "learn.plot(); learn.plot(); plt.savefig('a.png'); print(len(plt.gca().lines))",
        "learn.plot(); print(len(plt.gca().lines))",
        "gpud.apply(learn, lambda panel: panel.plot() or plt.show())",
        """
        data = {"method": "custom", "content": {"event": "click"}}
        message = {"content": {"comm_id": learn.show(), "data": data}, "buffers": []}
        for _ in range(2):
            comm.get_comm_manager().comm_msg(None, None, message)
            print(learn.clicks)
            learn.purge()
        """,
    ]
    book = nbformat.v4.new_notebook()
    book.cells = [nbformat.v4.new_code_cell(textwrap.dedent(each).strip()) for each in cells]
    NotebookClient(
        book, kernel_name="python3", resources={"metadata": {"path": tmp_path}}
    ).execute()
    assert [len(shown(cell, "image/png")) for cell in book.cells] == [0, 1, 1, 1, 0]
    assert [text(cell)[0] for cell in book.cells[1:3]] == ["2", "1"]
    assert text(book.cells[-1]) == "1\n2\n"
