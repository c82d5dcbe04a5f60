"""A made-up provider, loaded by entry point, that fails in the way its device's name says."""

import copy
import ctypes
import os
import sys
import time
from pathlib import Path

from trivium.graph.errors import DeviceError, UnsupportedError
from trivium.providers.interface import Device, HostExecutable
from trivium.providers.numpy import NumpyProvider
from trivium.providers.refusal import RefusedValuesError


class FaultyProvider(NumpyProvider):
    name = "faulty"

    def devices(self, emulate):
        return [Device("faulty:0", "gpu", self.name)]

    def compile(self, device, model, settings, effort):
        print("a driver's chatter on standard output", flush=True)
        Path(os.environ["FAULTY_PID_FILE"]).write_text(str(os.getpid()))
        # Only a lost device fails on the smallest model too, which has no weights.
        match device.name if model.constants or model.custom_operators or "lost" in device.name else "":
            case "lost":
                os.abort()
            case "out of memory":
                raise DeviceError("it ran out of memory")
            case "by value":
                return ByValue()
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
        if Lost.is_so:
            raise DeviceError("it is still lost")
        return super().compile(device, model, settings, effort)


class Lost:
    is_so = False


class ByValue(HostExecutable):
    """Gives its inputs back, unless the first is the name of a fault."""

    def run(self, inputs):
        match inputs[0] if isinstance(inputs[0], str) else "":
            case "abort":
                os.abort()
            case "hang":
                time.sleep(100)
            case "slow":
                time.sleep(1)
            case "refuse":
                raise RefusedValuesError("not these")
            case "out of memory":
                raise DeviceError("it ran out of memory")
            case "lose":
                Lost.is_so = True
                raise DeviceError("it was reset")
        return copy.deepcopy(inputs)


class Aborting(HostExecutable):
    def run(self, inputs):
        os.abort()
