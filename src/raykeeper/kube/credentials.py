"""Finds the API server and the user's credentials where kubectl would, and never writes to them."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raykeeper.errors import RaykeeperError, UsageError
from raykeeper.host.identity import SERVICE_ACCOUNT
from raykeeper.kube.resources import KubeError


class KubeCredentials:
    """An API server, and the login for it.

    `settings` is the official client's Configuration. `context` is None inside a cluster.
    """

    def __init__(self, settings: Any, context: str | None, namespace: str | None) -> None:
        self.settings = settings
        self.context = context
        self.namespace = namespace
        self._renewing = threading.Lock()

    def headers(self) -> dict[str, str]:
        """Asking renews a token that has expired, which may run the kubeconfig's plugin."""
        with self._renewing, _plugin_failures():
            values = [entry["value"] for entry in self.settings.auth_settings().values()]
        return {"authorization": values[0].strip()} if any(values) else {}


def load_credentials(kubeconfig: Path | str | None, context: str | None) -> KubeCredentials:
    try:
        from kubernetes.client import Configuration
    except ImportError:
        raise RaykeeperError(
            "Reading Kubernetes needs its client. Install it with `pip install 'kubernetes>=28.1'`."
        ) from None

    if kubeconfig and not os.path.exists(kubeconfig):
        raise UsageError(f"The kubeconfig {kubeconfig} does not exist.")
    wanted = str(kubeconfig or os.environ.get("KUBECONFIG") or Path.home() / ".kube" / "config")
    files = [file for file in wanted.split(os.pathsep) if os.path.isfile(file) and os.path.getsize(file)]
    if files:
        return _from_files(Configuration(), files, context)
    if not (kubeconfig or context) and os.environ.get("KUBERNETES_SERVICE_HOST"):
        return _from_service_account(Configuration())
    raise RaykeeperError(f"There is no kubeconfig in {wanted}. Name one with --kubeconfig or $KUBECONFIG.")


def _from_files(settings: Any, files: list[str], context: str | None) -> KubeCredentials:
    from kubernetes.config import ConfigException, kube_config

    where = os.pathsep.join(files)
    try:
        merged = kube_config.KubeConfigMerger(where)
        # For kubectl the first file that names a context wins. For the library it is the last.
        current = (content.get("current-context") for content in merged.config_files.values())
        context = context or next(filter(None, current), None)
        known = [entry["name"] for entry in merged.config.value["contexts"]]
        if context not in known:
            lack = f"no context {context}" if context else "no current context"
            raise UsageError(
                f"The kubeconfig {where} has {lack}. Choose with --context: {', '.join(known) or 'none'}."
            )
        loader = kube_config.KubeConfigLoader(merged.config, context, config_base_path=None)
        with _plugin_failures():
            loader.load_and_set(settings)
        if not getattr(loader, "host", None):
            raise ConfigException(f"the context {context} names no server")
        return KubeCredentials(settings, context, loader.current_context["context"].get("namespace"))
    except RaykeeperError:
        raise
    except (ConfigException, OSError) as error:
        reason = str(error)
    except Exception as error:
        # A parser's message would quote the file, tokens and all.
        reason = f"it is malformed ({type(error).__name__})"
    raise RaykeeperError(f"Could not use the kubeconfig {where}: {reason}. Try `kubectl config view`.")


def _from_service_account(settings: Any) -> KubeCredentials:
    from kubernetes.config import ConfigException, load_incluster_config

    try:
        load_incluster_config(settings)
    except (ConfigException, OSError) as error:
        raise RaykeeperError(
            f"There is no kubeconfig, and this pod's service account cannot be used: {error} "
            "Set `automountServiceAccountToken: true`, or name a kubeconfig with --kubeconfig."
        ) from None
    namespace = os.environ.get("POD_NAMESPACE")
    with contextlib.suppress(OSError):
        namespace = namespace or (SERVICE_ACCOUNT / "namespace").read_text().strip()
    return KubeCredentials(settings, None, namespace)


@contextlib.contextmanager
def _plugin_failures() -> Iterator[None]:
    """The library only logs the failure of a credential plugin, and would go on as nobody."""
    complaints: list[str] = []
    thread = threading.get_ident()

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.thread == thread:
                complaints.append(record.getMessage())

    listener = Listener(logging.ERROR)
    logging.root.addHandler(listener)
    try:
        yield
    finally:
        logging.root.removeHandler(listener)
    if complaints:
        raise KubeError(
            "signed-out",
            f"The kubeconfig's credential plugin failed: {complaints[0][:500].rstrip('.')}. "
            "Sign in again, until `kubectl get pods` works.",
        )
