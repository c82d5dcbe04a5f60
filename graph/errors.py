"""The errors that Trivium raises. Each message names the thing, the cause and the next step."""


class TriviumError(Exception):
    """The base of every error that Trivium raises."""


class ModelError(TriviumError):
    """The model cannot be read, or is not valid ONNX."""


class UnsupportedError(TriviumError):
    """The request is valid, but the allowed devices cannot carry it out."""


class DataError(TriviumError):
    """An input, tensor, option, plan or profile is not what was expected."""


class DeviceError(TriviumError):
    """A device is missing, was lost or ran out of memory."""
