"""Each call has its caller's directory, variables and settings, and what it sets comes back."""

import os

import gpud
from support import script
from workloads import Box


def test_what_a_call_sets_comes_back_unless_it_is_the_workers_own(tmp_path):
    (tmp_path / "run").mkdir()
    source = """
        import matplotlib, numpy as np, os, threading, torch
        def change(_):
            torch.set_float32_matmul_precision("high"), torch.set_default_dtype(torch.float64)
            torch.backends.cuda.enable_flash_sdp(False), torch.set_grad_enabled(False)
            matplotlib.rcParams["font.size"] = 20
            np.seterr(divide="raise"), os.chdir("run"), os.environ.pop("DOOMED")
            os.environ.update(MODE="eval", RANK="0", MASTER_PORT="1", CUDA_VISIBLE_DEVICES="7")
            torch.set_num_threads(threads + 1), torch.set_default_device("meta")
            exec("import os; os.environ['OF_A_LIBRARY'] = '1'", {})
            raise ValueError
        def look(_=None):
            return (
                torch.get_float32_matmul_precision(), torch.get_default_dtype(),
                torch.backends.cuda.flash_sdp_enabled(), torch.is_grad_enabled(),
                matplotlib.rcParams["font.size"], np.geterr()["divide"],
                os.path.basename(os.getcwd()), os.getenv("MODE"), os.getenv("DOOMED"),
            )
        os.environ["DOOMED"], threads = "1", torch.get_num_threads()
        first = look()
        with gpud.Executor(1) as pool:
            print(type(pool.submit(change, None).exception()).__name__, look() == first)
        learn = gpud.learner(dict)
        gpud.park(learn)
        try:
            gpud.apply(learn, change)
        except ValueError:
            print(*look(), gpud.isolated(look)() == gpud.apply(learn, look) == look())
        own = "RANK", "MASTER_PORT", "OF_A_LIBRARY", "CUDA_VISIBLE_DEVICES"
        print([os.getenv(n) for n in own], torch.get_num_threads() - threads, torch.ones(1).device)
        torch.set_grad_enabled(True), torch.backends.cuda.enable_flash_sdp(True), os.chdir("..")
        print(gpud.apply(learn, look) == look())
        import torch._dynamo
        for limit in 33, 44:
            torch._dynamo.config.cache_size_limit = limit
            assert gpud.apply(learn, lambda _: torch._dynamo.config.cache_size_limit) == limit
        dict.__setitem__(matplotlib.rcParams, "font.size", threading.Lock())
        try:
            len(learn)
        except gpud.TransferError as error:
            print(str(error).partition(" cannot")[0])
        matplotlib.rcParams["font.size"] = 9
        print(gpud.apply(learn, look) == look())
    """
    assert script(source, cwd=tmp_path).splitlines() == [
        "ValueError True",
        "high torch.float64 False False 20.0 raise run eval None True",
        "[None, None, None, ''] 0 cpu",
        "True",
        "the setting font.size of matplotlib",
        "True",
    ]


def test_each_client_of_a_learner_has_its_own_directory_and_variables(
    no_torch, tmp_path, monkeypatch
):
    for name in "first", "second":
        (tmp_path / name).mkdir()
    (tmp_path / "second/helper.py").write_text("NAME = 'helper'")
    monkeypatch.chdir(tmp_path / "first")
    monkeypatch.setenv("ONLY_FIRST", "1")
    learn = gpud.learner(Box)
    learn.run(lambda: os.environ.update(RANK="3"))
    source = """
        import os
        def look(_):
            names = "ONLY_FIRST", "ONLY_SECOND", "RANK"
            return os.path.basename(os.getcwd()), *map(os.getenv, names), __import__("helper").NAME
        print(*gpud.apply(gpud.attach(sys.argv[1]), look))
    """
    env = {k: v for k, v in os.environ.items() if k != "ONLY_FIRST"} | {"ONLY_SECOND": "2"}
    for is_parked in False, True:
        seen = script(source, gpud.info(learn).id, cwd=tmp_path / "second", env=env)
        assert seen == "second None 2 3 helper\n"
        if is_parked:
            script("gpud.park(gpud.attach(sys.argv[1]))", gpud.info(learn).id, cwd="/", env=env)
        own = learn.run(lambda: (os.getcwd(), os.getenv("ONLY_FIRST"), os.getenv("ONLY_SECOND")))
        assert own == (os.getcwd(), "1", None) == (str(tmp_path / "first"), "1", None)


def test_an_attachers_newer_code_reaches_the_learner_and_leaves_its_state(no_torch, tmp_path):
    module = "STEP = [0]\nRATE = {}\nDOUBLE = 2 * RATE\ndef step(_): STEP[0] += 1; return {}\n"
    (tmp_path / "job.py").write_text(module.format(1, "STEP"))
    script(
        """
        import job
        gpud.apply(gpud.learner(dict, name="job", keep=True), job.step)
        """,
        cwd=tmp_path,
    )
    (tmp_path / "job.py").write_text(module.format(20, "STEP, RATE, DOUBLE"))
    source = """
        import job
        print(gpud.apply(learn := gpud.attach("job"), job.step))
        learn.destroy()
    """
    assert script(source, cwd=tmp_path) == "([2], 20, 40)\n"
