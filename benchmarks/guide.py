"""Runs docs/idea-to-table.md as written, and times each command: python -m benchmarks.guide DIRECTORY"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

GUIDE = Path(__file__).parent.parent / "docs" / "idea-to-table.md"


def run_guide(directory: Path) -> None:
    """A Python or YAML block is the file that its first comment with a path names. An `sh` block is a command."""
    directory.mkdir(parents=True)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    durations = {}
    for language, text in re.findall(r"```(python|yaml|sh)\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL):
        if language == "sh":
            start = time.perf_counter()
            subprocess.run(text, shell=True, check=True, cwd=directory, env=environment)
            durations[text.strip()] = time.perf_counter() - start
        else:
            path = directory / re.findall(r"^# (\S+)$", text, re.MULTILINE)[0]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
    for command, seconds in (durations | {"total": sum(durations.values())}).items():
        print(f"{seconds:6.0f} s  {command}")


if __name__ == "__main__":
    run_guide(Path(sys.argv[1]))
