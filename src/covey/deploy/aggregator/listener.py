"""The HTTPS server: one port, one event loop on its own thread, and a fixed thread pool for disk access."""

import asyncio
import os
import socket
import ssl
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from aiohttp import web

from covey.errors import SettingsError

T = TypeVar("T")

DISK_THREADS = 2


def bound(host: str, port: int) -> socket.socket:
    """Returns a listening socket. An empty host means every interface."""
    try:
        is_dual = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_dual or ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024, dualstack_ipv6=is_dual)
    except (OSError, OverflowError) as error:
        why = os.strerror(number) if (number := getattr(error, "errno", 0) or 0) > 0 else error
        raise SettingsError(f"Cannot listen on {host or '*'}:{port}: {why}. Choose another --host or --port.") from None


class Listener:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._aborted: Future[Any] = Future()
        self._tasks: set[asyncio.Task[None]] = set()

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine on the loop and returns its result. Call it from another thread."""
        running = asyncio.run_coroutine_threadsafe(work, self._loop)
        wait([running, self._aborted], return_when=FIRST_COMPLETED)
        return (running if running.done() else self._aborted).result()

    def abort(self, error: Exception) -> None:
        """Makes `wait` raise this error."""
        self._aborted.set_exception(error)

    @contextmanager
    def serving(
        self,
        application: web.Application,
        context: ssl.SSLContext,
        port: socket.socket,
        on_failed_handshake: Callable[[str, str], None],
        *background: Callable[[], Coroutine[Any, Any, None]],
    ) -> Iterator[None]:
        """`on_failed_handshake` gets the peer's address and the reason."""
        pool, barrier = ThreadPoolExecutor(DISK_THREADS, "covey-disk"), threading.Barrier(DISK_THREADS)
        list(pool.map(lambda _: barrier.wait(), range(DISK_THREADS)))  # starts all of its threads now
        self._loop.set_default_executor(pool)
        thread = threading.Thread(target=self._loop.run_forever, name="covey-https", daemon=True)
        thread.start()
        runner = web.AppRunner(
            application, access_log=None, auto_decompress=False, shutdown_timeout=0.25, read_bufsize=2**19
        )

        async def shake_hands(peer: socket.socket, address: str) -> None:
            assert runner.server
            try:
                await self._loop.connect_accepted_socket(runner.server, peer, ssl=context)
            except OSError as error:
                reason = getattr(error, "verify_message", None) or getattr(error, "reason", None) or str(error)
                on_failed_handshake(address, reason or "it hung up")

        async def accept() -> None:
            """Accepts connections. asyncio's server hides failed handshakes, and aiohttp's shortens the backlog."""
            while True:
                try:
                    peer, (address, *_) = await self._loop.sock_accept(port)
                except OSError:  # no descriptor is free, or the peer has gone
                    await asyncio.sleep(0.1)
                else:
                    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    begin(shake_hands(peer, address))

        def begin(work: Coroutine[Any, Any, None]) -> None:
            self._tasks.add(task := asyncio.create_task(work))
            task.add_done_callback(self._tasks.discard)

        async def start() -> None:
            await runner.setup()
            port.setblocking(False)
            for work in (accept, *background):
                begin(work())

        async def stop() -> None:
            for task in list(self._tasks):
                task.cancel()
            transports = [peer.transport for peer in runner.server.connections] if runner.server else []
            await runner.cleanup()
            for transport in filter(None, transports):
                transport.abort()
            for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        try:
            self.wait(start())
            yield
        finally:
            asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            thread.join()
            pool.shutdown()
            self._loop.close()
