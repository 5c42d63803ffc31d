"""A shared daemon warms a fork server as its caller, for the GPU that a learner would get."""

import textwrap

from administration import needs_root
from support import eventually, finish
from test_many_users import lab, site  # noqa: F401

pytestmark = needs_root


def test_each_user_gets_a_server_of_their_own_that_suits_their_gpu(lab):  # noqa: F811
    def servers():
        children = (each for each in lab.daemon.descendants() if each.ppid() == lab.daemon.pid)
        return {e.uids().real: e.pid for e in children if "fork_server" in " ".join(e.cmdline())}

    clients = {}
    for user in lab.first, lab.second:
        (library := user.home / "site-packages").mkdir()
        (library / "torch.py").touch()
        (library / "asks.py").write_text("import os; os.environ.get('CUDA_VISIBLE_DEVICES')")
        source = f"""
            import os, sys
            os.environ.update(GPUD_WARM="on", GPUD_PRELOAD="asks", CUDA_VISIBLE_DEVICES="2")
            sys.path.append({str(library)!r})
            import gpud, torch
            del sys.modules["torch"], torch
            input()
            parent = lambda pid: open(f"/proc/{{pid}}/stat").read().rpartition(")")[2].split()[1]
            print(gpud.isolated(lambda: parent(os.getppid()))())
        """
        clients[user.uid] = user.start(user.python, "-c", textwrap.dedent(source))
    eventually(lambda: servers().keys() == clients.keys())
    for uid, server in servers().items():
        print(file=clients[uid].stdin, flush=True)
        assert finish(clients[uid]) == f"{server}\n"
