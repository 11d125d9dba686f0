"""Lets a server's processes share one import of SGLang, which takes each of them ten seconds.

They start as they otherwise do: from the launcher's environment, before any plugin is loaded.
"""

import multiprocessing


def register():
    set_start_method = multiprocessing.set_start_method
    multiprocessing.set_forkserver_preload(["sglang.srt.managers.scheduler"])
    multiprocessing.set_start_method = lambda _, force: set_start_method("forkserver", force)
