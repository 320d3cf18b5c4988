"""Reads manifest.json, and collects the command and the source code state that it records."""

import json
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oodlab.errors import OodlabError, summarize_error
from oodlab.runs.job import Job
from oodlab.runs.run_directory import MANIFEST

# The value of a key such as api_key or hf_token, and the credentials in a URL.
SECRET_PATTERN = re.compile(
    r"""(?P<key>(?<![a-z])(?:api_?key|access_?key|secret_?key|token|secret|password|credentials?)\s*[=:]\s*)"""
    r"""(?:'[^']*'|"[^"]*"|[^,}]*)|(?<=://)[^/@\s]+(?=@)""",
    re.IGNORECASE,
)


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return an empty mapping if the run has none."""
    try:
        return json.loads(path.read_bytes()) if (path := directory / MANIFEST).exists() else {}
    except ValueError as error:
        raise OodlabError(f"Cannot read {path}: {summarize_error(error)}") from error


def describe_job(job: Job, trains_classifier: bool) -> dict[str, Any]:
    return {
        "command": job.command_line,
        "git": read_git_state(),
        "overridden_keys": sorted(job.overridden_keys),
        "trains_classifier": trains_classifier,
        "has_shared_search": bool(job.searches),
    }


def format_job_command(command: str, overrides: Sequence[str]) -> str:
    """Return the command that repeats one job, whether a script, a multirun or Python started it."""
    redacted = (SECRET_PATTERN.sub(lambda match: f"{match['key'] or ''}REDACTED", text) for text in overrides)
    return shlex.join(["oodlab", command, *redacted])


def read_git_state() -> dict[str, Any] | None:
    """Return the working directory's commit, and whether a tracked file or an untracked source file differs from it.

    Return None if git is not installed, or there is no repository or no commit.
    """
    try:
        commit = _run_git("rev-parse", "HEAD")
        changes = _run_git("status", "--porcelain", "--untracked-files=no")
        new_sources = _run_git("ls-files", "--others", "--exclude-standard", "--", "*.py", "conf/*.yaml")
    except OSError, subprocess.SubprocessError:
        return None
    return {"commit": commit.decode().strip(), "dirty": bool(changes or new_sources)}


def _run_git(*arguments: str) -> bytes:
    command = ["git", "--no-optional-locks", *arguments]
    return subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=30, check=True).stdout
