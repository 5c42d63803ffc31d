"""Runs a notebook in a real kernel, and reads what its cells show."""

import nbclient
import zmq


class NotebookClient(nbclient.NotebookClient):
    def process_message(self, *args):
        """nbclient answers an output widget on the socket where it waits for the cell's reply.

        That send can swallow ZeroMQ's only signal that the reply has come, and nbclient then
        waits for ever. Reading EVENTS makes pyzmq look again.
        """
        try:
            return super().process_message(*args)
        finally:
            self.kc.shell_channel.socket.get(zmq.EVENTS)


def text(cell):
    return "".join(
        out.get("text") or out.get("data", {}).get("text/plain", "") for out in cell.outputs
    )


def shown(cell, kind):
    return [out.data[kind] for out in cell.outputs if kind in out.get("data", {})]


def widgets(book):
    states = book.metadata.widgets["application/vnd.jupyter.widget-state+json"]["state"]
    return [each["state"] for each in states.values()]
