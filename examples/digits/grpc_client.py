"""Trains with nothing but grpcio and the schema. First generate the stubs:

python -m grpc_tools.protoc -Iproto/gpud/v1 --python_out=. --grpc_python_out=. gpud.proto
PYTHONPATH=. python examples/digits/grpc_client.py SOCKET model.py train.npz test.npz
"""

import os
import sys

import gpud_pb2 as pb
import gpud_pb2_grpc as rpc
import grpc


def pieces(session, path):
    with open(path, "rb") as file:
        yield pb.UploadRequest(session=session, label=os.path.basename(path))
        while data := file.read(1 << 20):
            yield pb.UploadRequest(data=data)
    yield pb.UploadRequest(last=True)


def main(socket, *paths):
    # Without this option grpcio sends the socket's path as the authority, which is refused.
    channel = grpc.insecure_channel(f"unix:{socket}", [("grpc.default_authority", "localhost")])
    gpud = rpc.GpudStub(channel)
    session = gpud.OpenSession(pb.OpenSessionRequest(label="grpc_client.py")).id
    source, train, test = (gpud.UploadHandle(pieces(session, path)).id for path in paths)

    for lr in (0.01, 0.003):
        model = pb.Model(source=source, entry="build", optimizer=pb.Optimizer(lr=lr), seed=0)
        learner = gpud.CreateLearner(pb.CreateLearnerRequest(session=session, model=model)).id
        request = pb.TrainRequest(learner=learner, data=pb.Data(handle=train), epochs=15)
        for progress in gpud.Train(request):
            if progress.HasField("epoch_loss"):
                print(f"epoch {progress.epoch}: loss {progress.epoch_loss:.4f}", file=sys.stderr)
        metrics = gpud.Evaluate(pb.EvaluateRequest(learner=learner, data=pb.Data(handle=test)))
        receipt = gpud.DestroyLearner(pb.LearnerRequest(learner=learner)).receipt
        print(f"lr {lr}: accuracy {metrics.accuracy:.4f}, {pb.Outcome.Name(receipt.outcome)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
