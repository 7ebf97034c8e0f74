"""Sends orders to a worker process, with no second copy of the arrays in them."""

import pickle
from multiprocessing.connection import Connection
from typing import Any

_CHUNK_BYTES = 2**20


def send(connection: Connection, order: tuple[object, ...]) -> None:
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(order, protocol=5, buffer_callback=buffers.append)
    views = [each.raw() for each in buffers]
    connection.send((pickled, [len(view) for view in views]))
    for view in views:
        for start in range(0, len(view), _CHUNK_BYTES):
            connection.send_bytes(view[start : start + _CHUNK_BYTES])


def receive(connection: Connection) -> Any:
    pickled, sizes = connection.recv()
    buffers = [bytearray(size) for size in sizes]
    for buffer in buffers:
        for start in range(0, len(buffer), _CHUNK_BYTES):
            connection.recv_bytes_into(buffer, start)
    return pickle.loads(pickled, buffers=buffers)
