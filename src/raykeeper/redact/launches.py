"""Masks a command line and its environment for the record of what ran."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence

from raykeeper.redact.masker import RecordMasker
from raykeeper.redact.names import MASK, Secrecy, holds_secret, is_harmless_variable, looks_random, secrecy

CODE = "[code]"
_LONGEST_COMMAND, _LONGEST_VALUE = 8000, 1000
# The settings of the libraries whose failures `why` knows, and of Python.
_SETTINGS = re.compile(
    r"(?:NCCL|GLOO|CUDA|CUBLAS|CUDNN|TORCH|PYTORCH|VLLM|XLA|OMP|MKL|MALLOC|UCX|FI|HSA|TUNE)_\w+|PYTHON[A-Z]+"
    r"|LD_PRELOAD|VIRTUAL_ENV|CONDA_DEFAULT_ENV|HF_HOME|HF_\w+_OFFLINE|WANDB_MODE|LC_ALL"
    r"|SLURM_(?:JOB_PARTITION|JOB_NUM_NODES|CPUS_PER_TASK|MEM_PER_NODE|GPUS_ON_NODE)"
)
_NAME = re.compile(r"[A-Za-z_][\w.%-]{0,99}")
_FLAG = re.compile(r"--[A-Za-z][\w.-]*|-[A-Za-z][a-z_-]*")
_NAMES_A_THING = re.compile(r"[-_.](?:rev|revision|commit|sha|run[-_]?id|name|exp|experiment|tag|model)$")
_PLACE = re.compile(r"(?:/|s3://|gs://)[\w./-]*")
_CODE_IN_A_SCRIPT = r"""(?s:(?:"(?:[^"\\]|\\.)*"|'[^']*')(?=$|;| [;&|>])|.*)"""
_INLINE_CODE = re.compile(r"(python[\d.]*t?(?: -[A-Za-z]+)* -[A-Za-z]*c )" + _CODE_IN_A_SCRIPT)
_PYTHONS_OPTIONS = re.compile(r"python[\d.]*t?(?: -[A-Za-z]+)+$")
_OPAQUE = re.compile(r"[A-Za-z0-9+_-]{16,}=*")


def masked_command(argv: Sequence[str], environ: Mapping[str, str]) -> str:
    masker, words = RecordMasker(environ), list[str]()
    for before, word in zip(("", *argv), argv, strict=False):
        name, is_set, _ = word.partition("=")
        if re.fullmatch("-[A-Za-z]*c", before) and _PYTHONS_OPTIONS.search(" ".join(words)):
            word = CODE
        elif secret := _secret_in(before, word):
            word = word.removesuffix(secret) + MASK
        word = masker.text(word)
        # What has no telling name may still be a key.
        if not (_NAMES_A_THING.search(name if is_set else before) or _PLACE.fullmatch(word)):
            word = _OPAQUE.sub(lambda found: MASK if looks_random(found[0]) else found[0], word)
        words.append(_INLINE_CODE.sub(rf"\1{CODE}", word))
    quoted = (word if re.fullmatch(r"[\w@%+=:,./\[\]-]+", word) else shlex.quote(word) for word in words)
    return _cut(masker.text(" ".join(quoted)), _LONGEST_COMMAND)


def secrets_among(argv: Sequence[str]) -> dict[str, str]:
    """The arguments that are secrets by their names, as an environment for a masker to learn."""
    found = filter(None, map(_secret_in, ("", *argv), argv))
    return {f"SECRET_{number}": secret for number, secret in enumerate(found)}


def is_partial(command: str) -> bool:
    """Whether some of it was left out of the record."""
    return MASK in command or CODE in command or command.endswith("...")


def _secret_in(before: str, word: str) -> str | None:
    """The end of an argument, if that is one."""
    name, is_set, value = word.partition("=")
    if _FLAG.fullmatch(before) and not _FLAG.fullmatch(name) and _is_secret(before, word):
        return word
    return value if is_set and " " not in name and _is_secret(name, value) else None


def _is_secret(name: str, value: str) -> bool:
    """An argument's end is known, so it may have any character in it."""
    is_mixed = all(re.search(kind, value) for kind in ("[a-z]", "[A-Z]", r"\d", r"[^\w\s./:-]"))
    return holds_secret(name, value) or (is_mixed and secrecy(name) is not Secrecy.NONE)


def masked_variables(environ: Mapping[str, str]) -> dict[str, str | None]:
    masker = RecordMasker(environ)
    return {
        name: _cut(masker.text(value), _LONGEST_VALUE) if _is_safe(name, value) else None
        for name, value in sorted(environ.items())
        if _NAME.fullmatch(name)
    }


def _is_safe(name: str, value: str) -> bool:
    if secrecy(name) is not Secrecy.NONE:
        return False
    return is_harmless_variable(name, value) or bool(_SETTINGS.fullmatch(name) and not looks_random(value))


def _cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[:longest]}..."
