"""A made-up provider, loaded by entry point, that fails in the way its device's name says."""

import ctypes
import os
import sys
from pathlib import Path

from trivium.graph.errors import UnsupportedError
from trivium.providers.interface import Device, HostExecutable
from trivium.providers.numpy import NumpyProvider


class FaultyProvider(NumpyProvider):
    name = "faulty"

    def devices(self, emulate):
        return [Device("faulty:0", "gpu", self.name)]

    def compile(self, device, model, settings, effort):
        print("a driver's chatter on standard output", flush=True)
        Path(os.environ["FAULTY_PID_FILE"]).write_text(str(os.getpid()))
        match device.name:
            case "abort":
                print("the compiler's last words", file=sys.stderr, flush=True)
                os.abort()
            case "hang":
                # PyDLL keeps the GIL, as a stuck driver call may.
                while True:
                    ctypes.PyDLL("kernel32").Sleep(1000) if sys.platform == "win32" else ctypes.PyDLL(
                        None
                    ).sleep(1)
            case "refuse":
                raise UnsupportedError("it is too large")
            case "abort in run":
                return Aborting()
            case "store":
                assert effort.store.get("kernels", "absent") is None
                effort.store.put(
                    "kernels",
                    effort.key,
                    effort.store.get("kernels", "given") + model.constants["w"].tobytes(),
                )
            case "shader":
                raise UnsupportedError(" ".join(x.wgsl for x in model.custom_operators.values()))
        return super().compile(device, model, settings, effort)


class Aborting(HostExecutable):
    def run(self, inputs):
        os.abort()
