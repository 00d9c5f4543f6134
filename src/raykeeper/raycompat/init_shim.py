"""Lets `ray.init(num_cpus=...)` join the cluster of `raykeeper run`, where Ray would raise.

On a peer of `start --peers`, it makes the worker node's own drivers join that node, not the head beside it.

This file is copied, as sitecustomize.py, to a directory at the front of the command's PYTHONPATH.
It then runs in every Python that the command starts, whatever its version and packages, so it uses
only the standard library and old syntax. Imported under its own name it does nothing.
"""

import os
import sys

# Arguments that Ray rejects on an existing cluster, and the options of `run` that replace them.
OPTIONS = {
    "num_cpus": "--num-cpus",
    "num_gpus": "--num-gpus",
    "resources": "--resources",
    "labels": "--labels",
    "object_store_memory": "--object-store-memory",
    "storage": "--storage",
    "_system_config": "--system-config",
    "_enable_object_reconstruction": "--enable-object-reconstruction",
    "_node_name": "--node-name",
    # Not rejected, but the driver would look for the cluster's files, and write its log, there.
    "_temp_dir": "--temp-dir",
}


def joins_our_cluster(
    address: object, environ: "dict[str, str]", variable: str = "RAYKEEPER_RUN_ADDRESS"
) -> bool:
    ours = environ.get(variable)
    if address is None or address == "auto":
        address = environ.get("RAY_ADDRESS")
    if not ours:
        return False
    port = ours.rpartition(":")[2]
    return address in (ours, "localhost:" + port, "127.0.0.1:" + port)


def warning_for(argument: str, value: object, options_given: "list[str]") -> str:
    """Empty when the argument asked for nothing, or the user has already passed its option."""
    option = OPTIONS[argument]
    if value is None or value is False or value == {} or option in options_given:
        return ""
    if value is not True:
        # Only numbers are repeated: this line is archived, and a config may hold secrets.
        option += " " + (str(value) if isinstance(value, (int, float)) else "VALUE")
    return (
        "raykeeper: ignoring " + argument + " in ray.init(), because the cluster is already running. "
        "To set it, use `raykeeper run " + option + " -- ...`.\n"
    )


def patch(ray: object) -> None:
    import contextlib
    import functools
    import inspect

    original = vars(ray)["init"]
    # Where Ray no longer has `storage`, its own error says more than we could.
    known = [name for name in OPTIONS if name != "storage" or name in inspect.signature(original).parameters]

    @functools.wraps(original)
    def init(*args: object, **kwargs: object) -> object:
        if joins_our_cluster(args[0] if args else kwargs.get("address"), dict(os.environ)):
            given = os.environ.get("RAYKEEPER_RUN_OPTIONS", "").split()
            for name in known:
                value = kwargs.pop(name, None)
                with contextlib.suppress(Exception):
                    sys.stderr.write(warning_for(name, value, given))
        address = args[0] if args else kwargs.get("address")
        if joins_our_cluster(address, dict(os.environ), "RAYKEEPER_PEER_ADDRESS"):
            kwargs.setdefault("_temp_dir", os.environ.get("RAYKEEPER_PEER_TEMP_DIR"))
        return original(*args, **kwargs)

    vars(ray)["init"] = init
    # Pickle finds a function by its home module, and must find this same object there.
    home = sys.modules.get(original.__module__)
    if getattr(home, "init", None) is original:
        vars(home)["init"] = init


class PatchRayOnImport:
    """An import hook that leaves the finding to the hooks after it."""

    def find_spec(self, name: str, path: None = None, target: None = None) -> object:
        if name != "ray":
            return None
        finders = list(sys.meta_path)  # type: list[object]
        for finder in finders[finders.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                self._patch_after_loading(spec.loader)
                return spec
        return None

    def _patch_after_loading(self, loader: object) -> None:
        import contextlib

        load = getattr(loader, "exec_module", None)
        if load is None:
            return

        def exec_module(module: object) -> None:
            load(module)
            # A zip file's loader serves other modules too, and a module named ray may not be Ray.
            with contextlib.suppress(Exception):
                if vars(module)["__name__"] == "ray":
                    patch(module)

        with contextlib.suppress(Exception):
            vars(loader)["exec_module"] = exec_module


def _step_aside() -> None:
    """Leave the path, and run the sitecustomize that this one hides.

    If there is none, the ImportError tells Python's `site` so, exactly as it would have without us.
    """
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, PatchRayOnImport())  # type: ignore[arg-type]
    _step_aside()
