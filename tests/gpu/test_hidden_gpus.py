"""A client that has hidden its GPUs, and one that has a context of its own."""

import re

import pytest

HIDDEN = """
        import atexit, gpud
        gpud.hide_gpus()
        import torch
        from torch import nn
        device = "cuda" if torch.cuda.is_available() else "cpu"
        atexit.register(lambda: torch.cuda.is_initialized() and print("a context"))
"""


def test_every_way_to_name_the_gpu_works_and_makes_no_context(client, used_mib):
    source = """
        import concurrent.futures, copy, io, numpy
        model = gpud.learner(lambda: nn.Linear(4, 2).to("cuda"))
        x, array, file = torch.ones(1, 4), numpy.ones((1, 4), "float32"), io.BytesIO()
        torch.save(x, file)
        gpud.apply(model, lambda _: torch.save(torch.ones(1, 4, device="cuda"), "on_gpu.pt"))
        with torch.device("cuda"):
            by_default = torch.ones(1, 4)
        ways = [
            x.cuda(), x.cuda(0, non_blocking=True), x.to("cuda"), x.to(0), x.to(device="cuda:0"),
            x.to(model.weight.device), x.double().to(device, torch.float32), x.pin_memory().cuda(),
            x.type(torch.cuda.FloatTensor), x.type("torch.cuda.FloatTensor"),
            torch.ones(1, 4, device=device), by_default,
            torch.tensor([[1.0] * 4], device=torch.cuda.current_device()),
            torch.as_tensor(array, device="cuda"), torch.ones_like(x, device="cuda"),
            torch.load(io.BytesIO(file.getvalue()), map_location=device),
            copy.deepcopy(torch.load("on_gpu.pt")),
            concurrent.futures.ThreadPoolExecutor().submit(lambda: x.cuda()).result(),
            next(iter(torch.utils.data.DataLoader(x, pin_memory=True, num_workers=1))).cuda(),
        ]
        print(len({tuple(model(each).flatten().tolist()) for each in ways}))
        for each in ways:
            each.zero_()
        print(x.sum().item(), array.sum(), gpud.apply(model, lambda _, t: t.is_cuda, x))
        print(model.destroy().own_bytes)
    """
    before = used_mib()
    assert client(HIDDEN + source).splitlines() == ["1", "4.0 4.0 False", "0"]
    assert used_mib() <= before + 16


def test_the_usual_script_trains_on_the_gpu(client):
    source = """
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyLinear(3), nn.BatchNorm1d(3), nn.Linear(3, 1)).to(device)
        rnn = nn.RNN(4, 4).to(torch.device(device))
        optimiser = torch.optim.Adam([*model.parameters(), *rnn.parameters()], lr=0.1)
        noise = torch.Generator(device).manual_seed(5)
        x = torch.randn(8, 4).to(device)

        @gpud.isolated
        def train(model, rnn, optimiser):
            losses = []
            for _ in range(5):
                losses.append((model(rnn(x)[0]) - torch.ones(8, 1, device=device)).square().mean())
                optimiser.zero_grad(), losses[-1].backward(), optimiser.step()
            places = {each.device.type for each in [*model.parameters(), *model.buffers(), noise]}
            return places, noise.initial_seed(), bool(losses[-1] < losses[0])

        print(device, *train(model, rnn, optimiser))
        on_cpu = gpud.isolated(lambda t, d: (t.is_cuda, d.type), device="cpu")
        print(on_cpu(x, torch.device(device)))
        print(gpud.isolated(lambda: gpud.hide_gpus() or torch.ones(1).cuda().is_cuda)())
        child = "import gpud; gpud.hide_gpus(); import torch; print(torch.ones(1).cuda().is_cuda)"
        import subprocess, sys
        gpud.isolated(subprocess.check_call)([sys.executable, "-c", child])
    """
    lines = client(HIDDEN + source).splitlines()
    assert lines == ["cuda {'cuda'} 5 True", "(False, 'cpu')", "True", "True"]


def test_questions_about_the_gpu_get_the_workers_answers_or_a_hint(client):
    source = """
        def ask():
            cuda = torch.cuda
            return cuda.device_count(), cuda.get_device_name(), cuda.get_device_capability()
        print(ask() == gpud.isolated(ask)(), 0 < torch.cuda.mem_get_info()[0])
        torch.cuda.set_device(0), torch.cuda.synchronize(), torch.cuda.empty_cache()
        draw = gpud.isolated(lambda: torch.rand(1, device="cuda").item())
        with torch.random.fork_rng():
            first = draw()
        print(first == draw() != draw())

        torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
        local = nn.DataParallel(nn.Linear(4, 1)).module
        torch.compile(local, backend="aot_eager")(torch.ones(2, 4).cuda()).sum().backward()
        torch.optim.SGD(local.parameters(), lr=1).step()
        print(local.weight.grad.tolist())
        try:
            torch.cuda.Event().record()
        except gpud.InvalidRequest as error:
            print(error.hint)
    """
    assert client(HIDDEN + source).splitlines() == [
        "True True",
        "True",
        "[[2.0, 2.0, 2.0, 2.0]]",
        "run it in a worker, with gpud.apply(learn, function) or @gpud.isolated",
    ]


def test_torch_reports_no_gpu_if_workers_get_none(client):
    source = """
        import gpud, os, torch
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        gpud.hide_gpus()
        print(torch.cuda.is_available(), gpud.isolated(torch.cuda.is_available)())
    """
    assert client(source) == "False False"


def test_a_fastai_learner_that_is_built_in_the_client_trains_on_the_gpu(client):
    pytest.importorskip("fastai")
    source = """
        from fastai.vision.all import *
        def image(n):
            return PILImage.create(np.full((8, 8, 3), n % 2 * 200, "uint8"))
        def label(n):
            return n % 2
        block = DataBlock(
            (ImageBlock, CategoryBlock), get_x=image, get_y=label,
            batch_tfms=[Flip(), Normalize.from_stats(*imagenet_stats)],
        )
        dls = block.dataloaders(list(range(20)), bs=4, num_workers=0)
        dls.show_batch(max_n=2)
        local = Learner(dls, nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), metrics=accuracy)
        local.export("early.pkl")
        learn = gpud.learner(local)
        with learn.no_bar(), learn.no_logging():
            learn.fit(2, 0.01)
        print(gpud.apply(learn, lambda l: (l.model[1].weight.is_cuda, l.final_record[-1])))
        print(learn.model(dls.one_batch()[0]).shape, b"gpud._" in Path("early.pkl").read_bytes())
        bare = DataLoaders.from_dsets([(torch.ones(2), 0)] * 4, bs=2)
        print(gpud.apply(learn, lambda _, dls: dls.one_batch()[0].is_cuda, bare))
    """
    assert client(HIDDEN + source).splitlines() == [
        "(True, 1.0)",
        "torch.Size([4, 2]) False",
        "True",
    ]


def test_trainers_that_choose_their_device_in_the_client_choose_the_gpu(client):
    pytest.importorskip("lightning"), pytest.importorskip("transformers")
    source = """
        import lightning, transformers
        arguments = transformers.TrainingArguments("out")
        trainer = lightning.Trainer(logger=False, enable_checkpointing=False)
        @gpud.isolated
        def look(arguments, trainer):
            return arguments.device.type, trainer.strategy.root_device.type
        print(look(arguments, trainer))
    """
    assert client(HIDDEN + source) == "('cuda', 'cuda')"


OWN_CONTEXT = """
        import gpud, torch
        model = gpud.learner(lambda: torch.nn.Linear(4, 2).cuda())
        print("this process" in repr(gpud.park(model)))
        model(torch.ones(2, 4).cuda())
        print(gpud.park(model))
        print(receipt := model.destroy())
        print(receipt.own_bytes and receipt.own_bytes >> 20, receipt == model.destroy())
"""


def test_a_receipt_tells_of_the_clients_own_context(client, simulator):
    before, parked, destroyed, figures = client(OWN_CONTEXT).splitlines()
    assert (before, figures) == ("False", "402 True")
    for line in parked, destroyed:
        assert re.search(r"this process still holds 402(\.0)? MiB .* gpud.hide_gpus\(\)", line)
    simulator.set("hide_pids")
    assert "this process still holds an unknown amount" in client(OWN_CONTEXT)
