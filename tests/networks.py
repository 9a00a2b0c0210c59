"""Network namespaces joined by a router in this process, which delays, loses and cuts off their packets.

Each namespace has one TUN device and nothing else, so no packet can leave. That needs no netem in the kernel.
"""

import ctypes
import fcntl
import os
import random
import select
import socket
import struct
import subprocess
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

NEW_NETWORK, SET_INTERFACE, TUN_WITHOUT_HEADER = 0x40000000, 0x400454CA, 0x1001
LIBC = ctypes.CDLL(None, use_errno=True)


def enter(path):
    if LIBC.setns(os.open(path, os.O_RDONLY), NEW_NETWORK):
        raise OSError(ctypes.get_errno(), "setns")


def _make(address):
    """Runs in a thread of its own, since a namespace is a thread's."""
    if LIBC.unshare(NEW_NETWORK):
        raise OSError(ctypes.get_errno(), "unshare")
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, SET_INTERFACE, struct.pack("16sH22x", b"wire", TUN_WITHOUT_HEADER))
    commands = f"link set lo up\naddress add {address}/24 dev wire\nlink set wire up\n"
    subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)
    return device, os.open("/proc/thread-self/ns/net", os.O_RDONLY)


class Network:
    """The parties are 10.77.0.1, 10.77.0.2 and so on."""

    def __init__(self, names, delay, loss):
        self.delay, self.loss, self.cut_off, self.lost, self._is_open = delay, loss, set(), 0, True
        self.addresses = {name: f"10.77.0.{at}" for at, name in enumerate(names, 1)}
        self._devices, self._spaces = {}, {}
        for name, address in self.addresses.items():
            with ThreadPoolExecutor(1) as thread:
                self._devices[name], self._spaces[name] = thread.submit(_make, address).result()
        self._router = threading.Thread(target=self._route, daemon=True)
        self._router.start()

    def space(self, name):
        return f"/proc/{os.getpid()}/fd/{self._spaces[name]}"

    def _route(self):
        owners = {device: name for name, device in self._devices.items()}
        by_address = {socket.inet_aton(address): name for name, address in self.addresses.items()}
        on_their_way, chance = deque(), random.Random(0)
        while self._is_open:
            wait = max(0, on_their_way[0][0] - time.monotonic()) if on_their_way else 0.05
            for device in select.select(list(owners), [], [], wait)[0]:
                packet = os.read(device, 2**16)
                if packet[0] >> 4 == 4 and (target := by_address.get(packet[16:20])):
                    if self.cut_off & {owners[device], target} or chance.random() < self.loss:
                        self.lost += 1
                    else:
                        on_their_way.append((time.monotonic() + self.delay, target, packet))
            while on_their_way and on_their_way[0][0] <= time.monotonic():
                _, target, packet = on_their_way.popleft()
                os.write(self._devices[target], packet)

    def close(self):
        self._is_open = False
        self._router.join()
        for descriptor in (*self._devices.values(), *self._spaces.values()):
            os.close(descriptor)
