"""The gpud kernel is a full kernel, whichever worker it has."""

import jupyter_kernel_test
import nbformat
import papermill
import psutil
import pytest
import zmq
from support import PATIENCE, eventually, status, wait_for_exit


@pytest.fixture(autouse=True, scope="module")
def surroundings(shared_daemon, tmp_path_factory):
    """The classes below start their kernels before any test's own fixtures."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUD_SOCKET", str(shared_daemon.socket))
        patch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("GPUD_PRELOAD", "")
        yield


class TestConformance(jupyter_kernel_test.KernelTests):
    kernel_name, language_name, file_extension = "gpud", "python", ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('test', file=sys.stderr)"
    completion_samples = ({"text": "zi", "matches": {"zip"}},)
    complete_code_samples = ("1", "print('hello, world')", "def f(x):\n  return x*2\n\n\n")
    incomplete_code_samples = ("print('''hello", "def f(x):\n  x*2")
    invalid_code_samples = ("import = 7q",)
    code_page_something = "zip?"
    code_generate_error = "raise ValueError"
    code_execute_result = ({"code": "1+2+3", "result": "6"}, {"code": "[1, 2]", "result": "[1, 2]"})
    code_display_data = (
        {
            "code": "from IPython.display import HTML; display(HTML('<b>x</b>'))",
            "mime": "text/html",
        },
    )
    code_history_pattern = "1?2*"
    supported_history_operations = ("tail", "range", "search")
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"


class TestWelcome(jupyter_kernel_test.IopubWelcomeTests):
    kernel_name, support_iopub_welcome = "gpud", True


def test_input_debug_await_and_native_output_work_in_a_second_worker(kernel):
    first = kernel.run("import asyncio, os")
    kernel.park()
    cell = kernel.client.execute("print('hello', input('name? '))")
    assert kernel.client.get_stdin_msg(timeout=PATIENCE)["content"]["prompt"] == "name? "
    kernel.client.input("wörld")
    greeting = kernel.outcome(cell)
    assert greeting.text == "hello wörld"
    # Front ends take another id for a restart.
    assert greeting.reply["header"]["session"] == first.reply["header"]["session"]
    assert kernel("await asyncio.sleep(0, 'awaited')") == "'awaited'"
    cell = kernel.client.execute("os.write(1, b'native\\n');")
    kernel.printed(cell, "native")
    assert kernel.run("def fail(secret):\n    1 / 0\nfail(41)").error.startswith("ZeroDivision")
    cell = kernel.client.execute("%debug")
    for command in ("p secret + 1", "q"):
        kernel.client.get_stdin_msg(timeout=PATIENCE)
        kernel.client.input(command)
    assert "42" in kernel.outcome(cell).text


@pytest.mark.parametrize("wait", ["while True: time.sleep(0.05)", "await asyncio.sleep(500)"])
def test_an_interrupt_stops_the_cell_and_those_behind_it(kernel, wait):
    cell = kernel.client.execute(f"import asyncio, time\nx = 1\nprint('in', flush=True)\n{wait}")
    behind = kernel.client.execute("x = 2")
    kernel.printed(cell, "in")
    kernel.manager.interrupt_kernel()
    assert kernel.outcome(cell).error.startswith(("KeyboardInterrupt", "CancelledError"))
    assert kernel.outcome(behind).content["status"] == "aborted"
    assert kernel("x") == "1"


def test_a_cell_that_ipykernel_leaves_unanswered_fails_and_the_next_runs(kernel):
    kernel("import sys\nown = sys.stdout")
    assert "closed file" in kernel.run("with open('log', 'w') as sys.stdout: pass").error
    assert kernel("sys.stdout = own; 1") == "1"
    # As a second Ctrl-C does, when it lands after the cell's code.
    late = "def flush():\n    del own.flush\n    raise KeyboardInterrupt\n"
    hook = "get_ipython().payload_manager.clear_payload = lambda: setattr(own, 'flush', flush)"
    assert "KeyboardInterrupt" in kernel.run(late + hook).error
    kernel("del get_ipython().payload_manager.clear_payload; vars(own).pop('flush', None)")
    assert kernel.ask("execute_request")["status"] == "error"
    assert kernel.run("2").content["execution_count"] == 6


def test_cells_that_wait_behind_a_parking_each_run_once(kernel, tmp_path):
    codes = [f"open('log', 'a').write('{n}')\n%gpud park" for n in range(3)]
    cells = [kernel.client.execute(code) for code in codes]
    outcomes = [kernel.outcome(each) for each in cells]
    assert [each.content["execution_count"] for each in outcomes] == [1, 2, 3]
    assert all("verified" in each.text for each in outcomes)
    assert (tmp_path / "log").read_text() == "012"
    assert kernel.learner["parkings"] == 3


def test_a_widget_works_in_both_directions_across_parkings(kernel):
    made = kernel.run(
        "import ipywidgets\n"
        "slider, seen = ipywidgets.IntSlider(3), []\n"
        "slider.observe(lambda change: seen.append(change.new), 'value')\n"
        "slider"
    )
    id = made.of("execute_result")[0]["data"]["application/vnd.jupyter.widget-view+json"][
        "model_id"
    ]
    kernel.park()
    assert id in kernel.ask("comm_info_request", target_name="jupyter.widget")["comms"]
    assert kernel.learner["state"] == "parked"
    drag = {"method": "update", "state": {"value": 7}, "buffer_paths": []}
    kernel.outcome(kernel.send("comm_msg", {"comm_id": id, "data": drag}), channel=None)
    kernel.park()
    changed = kernel.run("slider.value += 1; seen")
    assert changed.text == "[7, 8]"
    assert [(m["comm_id"], m["data"]["state"]) for m in changed.of("comm_msg")] == [
        (id, {"value": 8})
    ]
    # A page that is loaded again asks for the state of all widgets.
    kernel.park()
    opening = kernel.client.session.msg(
        "comm_open",
        {"comm_id": "c", "target_name": "jupyter.widget.control", "data": {}},
        metadata={"version": "1.0.0"},
    )
    kernel.client.shell_channel.send(opening)
    asked = kernel.send("comm_msg", {"comm_id": "c", "data": {"method": "request_states"}})
    (states,) = kernel.outcome(asked, channel=None).of("comm_msg")
    assert states["data"]["states"][id]["state"]["value"] == 8


def test_the_debugger_stops_at_a_breakpoint_in_code_from_before_a_parking(kernel):
    def debug(command, **arguments):
        request = {"type": "request", "seq": next(numbers), "command": command}
        return kernel.ask("debug_request", "control", **request, arguments=arguments)

    numbers, code = iter(range(1, 100)), "def double(x):\n    y = x * 2\n    return y"
    kernel(code)
    before = debug("debugInfo")["body"]
    kernel.park()
    assert debug("debugInfo")["body"] == before
    assert kernel.learner["state"] == "parked"
    debug("initialize", clientID="test", adapterID="python", linesStartAt1=True, pathFormat="path")
    debug("attach")
    source = {"path": debug("dumpCell", code=code)["body"]["sourcePath"]}
    debug("setBreakpoints", source=source, breakpoints=[{"line": 3}])
    debug("configurationDone")
    cell = kernel.client.execute("double(21)")
    while (event := kernel.client.get_iopub_msg(timeout=PATIENCE))["content"].get(
        "event"
    ) != "stopped":
        kernel._published[event["parent_header"].get("msg_id")].append(event)
    thread = event["content"]["body"]["threadId"]
    top = debug("stackTrace", threadId=thread)["body"]["stackFrames"][0]
    assert (top["name"], top["line"]) == ("double", 3)
    debug("continue", threadId=thread)
    assert kernel.outcome(cell).text == "42"
    assert "the debugger's session" in kernel("%gpud park")
    debug("disconnect", restart=False, terminateDebuggee=False)
    assert "verified" in kernel("%gpud park")


def test_papermill_runs_a_notebook_with_parameters(no_torch, tmp_path):
    cells = [nbformat.v4.new_code_cell(each) for each in ("n = 1", "%gpud park", "print(n + 1)")]
    cells[0].metadata.tags = ["parameters"]
    spec = {"name": "gpud", "display_name": "Python (gpud)", "language": "python"}
    nbformat.write(
        nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": spec}), tmp_path / "a.ipynb"
    )
    done = papermill.execute_notebook(tmp_path / "a.ipynb", None, {"n": 6}, progress_bar=False)
    assert done.cells[-1].outputs[0].text == "7\n"


def test_the_notebooks_name_is_only_in_labels_which_are_private(kernel):
    assert kernel.notebook not in str(kernel.learner | {"label": None})


def test_it_encrypts_when_jupyter_asks(no_torch, start_kernel):
    kernel = start_kernel(transport_encryption="required")
    assert kernel.client.curve_publickey
    assert kernel("6 * 7") == "42"


def test_a_request_that_is_garbled_forged_or_repeated_is_ignored(kernel):
    kernel("n = 0")
    session, sock = kernel.client.session, kernel.client.shell_channel.socket
    request = session.msg("execute_request", {"code": "n += 1"})
    sock.send_multipart(frames := session.serialize(request))
    kernel.outcome(request["msg_id"])
    kernel.park()
    forged = [frames[0], b"0" * 64, *frames[2:]]
    for each in (frames, forged, [b"nonsense"], [*frames[:2], b"[]", *frames[3:]]):
        sock.send_multipart(each)
    assert kernel.ask("complete_request", code="n")["status"] == "error"
    assert kernel.learner["state"] == "parked"
    assert kernel("n") == "1"


def test_a_restart_finishes_the_notebook_as_python_does_and_leaves_nothing(kernel, tmp_path):
    kernel("import atexit\nlog = open('log', 'w')\natexit.register(log.write, 'bye')")
    kernel.park()
    old, front = kernel.learner["id"], psutil.Process(kernel.manager.provisioner.pid)
    assert not any("torch" in each.path for each in front.memory_maps())
    kernel.manager.restart_kernel()
    kernel.client.wait_for_ready(PATIENCE)
    assert (tmp_path / "log").read_text() == "bye"
    assert old not in [each["id"] for each in status()["learners"]]
    assert kernel.run("log").error.startswith("NameError")


@pytest.mark.parametrize("how", ["terminate", "kill", "exit"])
def test_the_worker_ends_with_the_front(kernel, how):
    worker, front = kernel.learner["pid"], psutil.Process(kernel.manager.provisioner.pid)
    kernel.run("exit()") if how == "exit" else getattr(front, how)()
    wait_for_exit(front.pid, worker)
    eventually(lambda: kernel.notebook not in [each["label"] for each in status()["learners"]])


def test_a_kernel_that_cannot_start_says_why_in_the_cell(no_torch, start_kernel):
    kernel = start_kernel("--memory", "8")
    assert "8" in kernel.run("1").error
    assert "hint" in kernel.run("1").error
    with zmq.Context() as context, context.socket(zmq.REQ) as heart:
        heart.connect(f"tcp://127.0.0.1:{kernel.manager.hb_port}")
        heart.send(b"ping")
        assert heart.poll(PATIENCE * 1000) and heart.recv() == b"ping"
