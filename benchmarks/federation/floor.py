"""The floor: each site gets the model's bytes over a bare TLS socket and returns them, and they are synced to disk."""

import os
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_PIECE = 2**20


def _context(folder: Path, purpose: ssl.Purpose) -> ssl.SSLContext:
    context = ssl.create_default_context(purpose, cafile=folder / "authority.pem")
    context.load_cert_chain(folder / "certificate.pem", folder / "key.pem")
    context.verify_mode = ssl.CERT_REQUIRED
    return context


def _fill(connection: ssl.SSLSocket, buffer: memoryview) -> None:
    while buffer:
        if not (count := connection.recv_into(buffer)):
            raise EOFError
        buffer = buffer[count:]


def round_seconds(folder: Path, size: int, sites: int, rounds: int) -> list[float]:
    context, model, seconds = _context(folder / "authority/aggregator", ssl.Purpose.CLIENT_AUTH), os.urandom(size), []

    def exchange(site: int) -> None:
        connections[site].sendall(model)
        with (folder / f"{site}-{len(seconds)}.bytes").open("wb") as file:
            for start in range(0, size, _PIECE):
                _fill(connections[site], piece := buffers[site][: size - start])
                file.write(piece)
            file.flush()
            os.fsync(file.fileno())

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(sites) as pool:
        server.settimeout(60)
        port, buffers = server.getsockname()[1], [memoryview(bytearray(_PIECE)) for _ in range(sites)]
        command = [sys.executable, __file__, str(port), str(size), str(rounds)]
        processes = [subprocess.Popen([*command, folder / str(site)]) for site in range(sites)]
        connections = [context.wrap_socket(server.accept()[0], server_side=True) for _ in processes]
        for connection in connections:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(rounds):
            began = time.perf_counter()
            list(pool.map(exchange, range(sites)))
            seconds.append(time.perf_counter() - began)
        for process, connection in zip(processes, connections, strict=True):
            process.wait(60)
            connection.close()
    return seconds


def _site(port: int, size: int, rounds: int, folder: Path) -> None:
    plain, model = socket.create_connection(("127.0.0.1", port)), memoryview(bytearray(size))
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with _context(folder, ssl.Purpose.SERVER_AUTH).wrap_socket(plain, server_hostname="localhost") as connection:
        for _ in range(rounds):
            _fill(connection, model)
            connection.sendall(model)


if __name__ == "__main__":
    _site(*map(int, sys.argv[1:4]), Path(sys.argv[4]))
