"""What every child process needs, and what a parent does for the children that it forks."""

import gc
import importlib
import multiprocessing
import os
import sys
import threading
import time

import psutil


def exit_with_parent(pid: int | None = None) -> None:
    """Leave no process behind, even when the parent dies by kill -9."""
    pid = pid or getattr(multiprocessing.parent_process(), "pid", None)

    def watch() -> None:
        while os.getppid() == pid:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def unshare_file_positions() -> None:
    """A fork shares each open file's position, so one process's seek would move another's read."""
    for file in psutil.Process().open_files() if sys.platform == "linux" else ():
        if file.mode == "r":
            own = os.open(f"/proc/self/fd/{file.fd}", os.O_RDONLY)
            os.lseek(own, file.position, os.SEEK_SET)
            os.dup2(own, file.fd, inheritable=False)
            os.close(own)


def import_quickly(name: str) -> None:
    """Import a large library. Its objects all stay, so the collector's passes would be wasted."""
    if name not in sys.modules and gc.isenabled():
        gc.disable()
        try:
            importlib.import_module(name)
            gc.freeze()
        finally:
            gc.enable()
