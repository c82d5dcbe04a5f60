"""Capturing a library's chatter loses nothing that another thread writes."""

import logging
import os
import threading

from tests.providers.running import run_python
from trivium.providers.native_output import captured_stderr

CHATTER = "Warning: maxDynamicUniformBuffersPerPipelineLayout artificially reduced from 507904 to 16\n"


def test_another_threads_output_gets_through(capfd, caplog):
    inside, written = threading.Event(), threading.Event()

    def start_library():
        with captured_stderr():
            os.write(2, CHATTER.encode())
            inside.set()
            written.wait()

    thread = threading.Thread(target=start_library)
    with caplog.at_level(logging.DEBUG, "trivium.providers.native_output"):
        thread.start()
        inside.wait()
        os.write(2, "50% é\rmine\n".encode())
        written.set()
        thread.join()
    assert capfd.readouterr().err.replace("\r", "\n") == "50% é\nmine\n"
    assert "artificially reduced" in caplog.text and "mine" not in caplog.text


def test_with_no_other_thread_all_is_the_librarys():
    code = """
import os
from trivium.providers.native_output import captured_stderr
with captured_stderr():
    os.write(2, b"a driver that nobody has heard of")
print("quiet")"""
    assert run_python(code) == "quiet"
