"""A kept learner's snapshot comes back from its bytes alone, as after a reboot."""

import gpud
import stored
from support import script


def test_files_are_found_again_by_path_or_inside_the_snapshot(serve, tmp_path):
    daemon = serve()
    source = """
        import numpy, os, tempfile
        os.chdir(sys.argv[1])
        numpy.save("table.npy", numpy.arange(1000))

        def make(shared):
            shared[7] = 7
            log, scratch = open("log", "w"), tempfile.TemporaryFile()
            log.write("one\\n"), scratch.write(b"nameless")
            table = numpy.load("table.npy", mmap_mode="r")
            return dict(shared=shared, log=log, scratch=scratch, table=table)

        shared = gpud.share(numpy.ones(20 << 20, numpy.uint8))
        gpud.park(gpud.learner(make, shared, name="whole", keep=True))
        gpud.park(gpud.learner(list, name="blank", keep=True))
    """
    script(source, tmp_path)
    daemon.process.terminate()
    daemon.process.wait()
    stored.replace_snapshots(
        daemon.socket, {"blank": stored.take_snapshots(daemon.socket)["whole"]}
    )
    daemon.start()

    def inspect(own):
        own["log"].write("three\n"), own["log"].flush(), own["scratch"].seek(0)
        return int(own["shared"].sum()), int(own["table"].sum()), own["scratch"].read()

    learn, table = gpud.attach("blank"), tmp_path / "table.npy"
    table.write_bytes(table.read_bytes()[:-1] + b"x")
    (tmp_path / "log").write_text("one\ntwo\n")
    assert gpud.apply(learn, inspect) == ((20 << 20) + 6, 499500, b"nameless")
    assert (tmp_path / "log").read_text() == "one\ntwo\nthree\n"
