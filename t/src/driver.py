"""Drives a launcher through streams that a shell script cannot make: driver.py CASE COMMAND..."""

import os
import pty
import select
import socket
import struct
import subprocess
import sys
import time

LIMIT = 30


def wait_for(condition):
    deadline = time.monotonic() + LIMIT
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def nonblocking_input(command):
    """Writes each line only once the job has echoed the one before, so that the pipe runs empty."""
    theirs, ours = os.pipe()
    os.set_blocking(theirs, False)
    launch = subprocess.Popen(command + ["cat"], stdin=theirs, stdout=subprocess.PIPE)
    for line in b"one\n", b"two\n", b"three\n":
        os.write(ours, line)
        assert launch.stdout.readline() == line
    os.close(ours)
    return launch.wait(LIMIT)


def full_output(command):
    """Starts the command on a full non-blocking pipe, and prints what it adds once it waits or has ended."""
    ours, theirs = os.pipe()
    os.set_blocking(theirs, False)
    filling = os.write(theirs, bytes(1 << 20))
    launch = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs)
    os.close(theirs)
    try:
        launch.wait(2)
    except subprocess.TimeoutExpired:
        pass
    with open(ours, "rb") as output:
        sys.stdout.buffer.write(output.read()[filling:])
    return launch.wait(LIMIT)


def broken_input(command):
    """Resets the connection that is the job's input, after its first line."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        ours = socket.create_connection(server.getsockname())
        theirs, _ = server.accept()
    launch = subprocess.Popen(command + ["cat"], stdin=theirs, stdout=subprocess.PIPE)
    ours.sendall(b"one\n")
    assert launch.stdout.readline() == b"one\n"
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    ours.close()
    return launch.wait(LIMIT)


def closed_terminal(command):
    """Gives the job either end of a terminal, and closes the other after a line."""
    for order in 1, -1:
        ours, theirs = pty.openpty()[::order]
        launch = subprocess.Popen(command + ["cat"], stdin=theirs, stdout=subprocess.PIPE)
        os.close(theirs)
        os.write(ours, b"one\n")
        assert launch.stdout.readline().strip() == b"one"
        os.close(ours)
        assert launch.wait(LIMIT) == 0
    return 0


def job_control(command):
    """Types at an interactive shell: a line for the job, Ctrl-Z, bg, fg, and another line."""
    shell, terminal = pty.fork()
    if shell == 0:
        os.execvp("bash", ["bash", "--norc", "--noprofile", "-i"])
    seen = bytearray()

    def has_shown(text):
        while select.select([terminal], [], [], 0)[0]:
            seen.extend(os.read(terminal, 4096))
        return text in seen

    def answers(typed, expected):
        seen.clear()
        os.write(terminal, typed)
        wait_for(lambda: has_shown(expected))

    try:
        answers(" ".join(command).encode() + b" sed -u s/^/got:/\n", b"got:/")
        wait_for(lambda: os.tcgetpgrp(terminal) != shell)
        answers(b"one\n", b"got:one")
        answers(b"\x1a", b"Stopped")
        answers(b"bg; sleep 1; jobs\n", b"Running")
        os.write(terminal, b"fg\n")
        wait_for(lambda: os.tcgetpgrp(terminal) != shell)
        answers(b"two\n", b"got:two")
        os.write(terminal, b"\x04")
        wait_for(lambda: os.tcgetpgrp(terminal) == shell)
        answers(b"echo status:$?\n", b"status:0")
    finally:
        print(seen.decode(errors="replace"))
        os.close(terminal)
    return 0


sys.exit(globals()[sys.argv[1]](sys.argv[2:]))
