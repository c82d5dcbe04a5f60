"""A made-up accelerator, loaded by entry point, whose compiler aborts or hangs on one operator."""

import os
import time

from trivium.providers.interface import Device
from trivium.providers.numpy import NumpyProvider


class FragileProvider(NumpyProvider):
    name = "fragile"

    def devices(self, emulate):
        return [Device("fragile:0", "gpu", self.name)]

    def compile(self, device, model, settings, effort):
        for operation in model.operations:
            if operation.op_type in ("Erf", "Sin"):
                with open(os.environ["FRAGILE_LOG"], "a") as log:
                    print(os.getpid(), file=log)
                os.abort() if operation.op_type == "Erf" else time.sleep(600)
        return super().compile(device, model, settings, effort)
