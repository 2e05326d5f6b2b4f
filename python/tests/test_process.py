"""The client as part of a whole process: signals, forks, exits, and the manual's examples."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import drain, wait_until

PAGE = Path(__file__).parents[2] / "docs/reference/python.md"


def start(site, program):
    command = [sys.executable, "-u", "-c", f"import waypost\n{program}"]
    environment = {**os.environ, "WAYPOST_DIR": str(site.dir)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=site.dir.parent, env=environment, text=True, **pipes)


def is_asleep(process):
    return Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2].startswith("S")


@pytest.mark.parametrize(
    "wait",
    [
        "client.receive('empty')",
        "client.serve('empty', print)",
        "client.poll(request.id)",
        "client.send('small', 'x')",
        "client.send_all('small', iter(str, None))",
        "client.send('q@nowhere', 'x', ack='delivered')",
    ],
)
def test_ctrl_c_ends_any_wait(hq, wait):
    hq.configure("[queue.small]\nmax_messages = 1")
    program = f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
with waypost.connect() as client:
    request = client.call('small', 'x')
    print('waiting')
    {wait}
"""
    with start(hq, program) as process:
        assert process.stdout.readline() == "waiting\n"
        wait_until(lambda: is_asleep(process))
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1].endswith("KeyboardInterrupt\n")


def test_forked_child_must_connect_for_itself(hq, client):
    program = """
import os
client = waypost.connect()
if os.fork() == 0:
    try:
        client.send('q', 'inherited')
    except waypost.Closed:
        waypost.connect().send('q', 'child')
    os._exit(0)
os.wait()
client.send('q', 'parent')
"""
    with start(hq, program) as process:
        process.communicate()
    assert drain(client, "q") == [b"child", b"parent"]


def test_process_exits_cleanly_with_work_in_progress(hq, client):
    program = """
import threading
client = waypost.connect()
client.call('q', 'held').on_outcome(print)
held = client.receive('q')
threading.Thread(target=client.send_all, args=('flood', iter(str, None)), daemon=True).start()
threading.Thread(target=client.receive, args=('empty',), daemon=True).start()
"""
    with start(hq, program) as process:
        assert (process.communicate(), process.returncode) == (("", ""), 0)
    assert client.receive("q").body == b"held"


def test_examples_in_the_manual_print_what_they_promise(hq):
    program = "".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL))
    with start(hq, program) as process:
        output, errors = process.communicate()
    assert (output.splitlines(), errors) == (re.findall("# prints (.*)", program), "")
