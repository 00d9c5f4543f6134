"""Applies the patches beside this file as Ray is imported.

Every Python that a command starts runs this, even one too old for Ray, so it keeps to old syntax.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PATCHES = {
    "ray._private.services": ["daemons"],
    "ray": ["stack_access", "shared_cluster", "command_clusters"],
    "ray.dashboard.utils": ["moved_ports"],
    "torch.distributed.distributed_c10d": ["torch_rank"],
}


def _apply(patch: str, module: object) -> None:
    from importlib.util import module_from_spec, spec_from_file_location

    spec = spec_from_file_location("raykeeper_shim_" + patch, os.path.join(_HERE, patch + ".py"))
    if spec and spec.loader:
        loaded = module_from_spec(spec)
        spec.loader.exec_module(loaded)
        loaded.patch(module)


class PatchRayOnImport:
    """An import hook that leaves the finding to the hooks after it."""

    def find_spec(self, name: str, path: None = None, target: None = None) -> object:
        if name not in _PATCHES:
            return None
        finders = list(sys.meta_path)  # type: list[object]
        for finder in finders[finders.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                self._patch_after_loading(name, spec.loader)
                return spec
        return None

    def _patch_after_loading(self, name: str, loader: object) -> None:
        import contextlib

        load = getattr(loader, "exec_module", None)
        if load is None:
            return

        def exec_module(module: object) -> None:
            load(module)
            # A zip file's loader serves other modules too, and a module named ray may not be Ray.
            for patch in _PATCHES[name] if vars(module)["__name__"] == name else ():
                with contextlib.suppress(Exception):
                    _apply(patch, module)

        with contextlib.suppress(Exception):
            vars(loader)["exec_module"] = exec_module


def _step_aside() -> None:
    """Leave the path, and run the sitecustomize that this one hides.

    If there is none, the ImportError tells Python's `site` so, exactly as it would have without us.
    """
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


def install() -> None:
    """`raykeeper-shim.pth` calls this too."""
    # Another copy of raykeeper may be on the path too. The first one's patches are enough.
    if not any(type(hook).__name__ == "PatchRayOnImport" for hook in sys.meta_path):
        sys.meta_path.insert(0, PatchRayOnImport())  # type: ignore[arg-type]


if __name__ == "sitecustomize":
    install()
    _step_aside()
