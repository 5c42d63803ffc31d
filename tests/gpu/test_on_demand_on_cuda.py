"""torch in a learner that claims its GPU when it first uses it."""

from concurrent.futures import ThreadPoolExecutor

import gpud
import pytest
import torch
from demands import unclaimed
from support import eventually

USES = [
    lambda: torch.ones(2).cuda(),
    lambda: torch.ones(2).to("cuda"),
    lambda: torch.ones(2, device="cuda"),
    lambda: torch.ones(2).pin_memory(),
    lambda: torch.cuda.set_device(0),
    lambda: torch.cuda.Stream(),
    lambda: torch.cuda.mem_get_info(),
    lambda: ThreadPoolExecutor().submit(torch.zeros, 1, device="cuda").result(),
]


class Book:
    def run(self, function):
        return function(self)


def hold(gpu):
    return gpud.learner(Book, exclusive=True, device=gpu, queue_timeout=0)


def test_questions_claim_nothing_and_a_use_takes_the_free_gpu(two_gpus, used_mib):
    def ask(book):
        torch.manual_seed(1)
        book.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return str(book.device), torch.cuda.device_count()

    def fill(book):
        book.values = torch.rand(4, device=book.device)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(3 << 30, dtype=torch.uint8, device=book.device)

    book = unclaimed(Book, memory="2GiB")
    assert book.run(ask) == ("cuda", 1)
    gpud.park(book)
    assert book.run(lambda book: book.device.type) == "cuda"
    assert gpud.info(book).devices == []
    offered = book.run(lambda _: __import__("os").environ["GPUD_GPUS"])
    other = 1 - two_gpus.index(offered)
    holder, before = hold(offered), used_mib(other)
    book.run(fill)
    assert gpud.info(book).devices == [f"cuda:{other}"]
    assert used_mib(other) > before + 100
    assert book.destroy().outcome == holder.destroy().outcome == "verified"


def test_every_use_is_refused_while_there_is_no_room_and_works_later(gpu, used_mib):
    def train_on_the_host(_):
        model = torch.nn.Linear(2, 2)
        model(torch.ones(2)).sum().backward()
        torch.optim.Adam(model.parameters()).step()

    holder, before = hold(gpu), used_mib()
    book = unclaimed(Book, queue_timeout=0)
    book.run(train_on_the_host)
    for use in USES:
        with pytest.raises(gpud.NotAdmitted, match="exclusive"):
            book.run(lambda _, use=use: use())
    assert used_mib() < before + 100
    holder.destroy()
    book.run(lambda book: setattr(book, "values", torch.arange(4.0).cuda()))

    gpud.park(book)
    holder = hold(gpu)
    with pytest.raises(gpud.NotAdmitted, match="stays parked"):
        book.run(id)
    assert gpud.info(book).state == "parked"
    holder.destroy()
    assert book.run(lambda book: (book.values.is_cuda, book.values.sum().item())) == (True, 6)


def test_the_wait_of_a_restore_reaches_its_caller(gpu, capfd):
    book = unclaimed(Book)
    book.run(lambda book: setattr(book, "values", torch.ones(4, device="cuda")))
    gpud.park(book)
    holder = hold(gpu)
    with ThreadPoolExecutor() as threads:
        call = threads.submit(book.run, lambda book: book.values.is_cuda)
        try:
            eventually(lambda: "waiting, number 1 in the queue" in capfd.readouterr().err)
        finally:
            holder.destroy()
        assert call.result()
    assert "waiting" not in capfd.readouterr().err
