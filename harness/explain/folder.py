"""Which files of a folder are logs."""

import os
import re
from pathlib import Path

# train.log, train.log.1.gz, slurm-7.out, stderr, log_0, and glog's tpu_driver.HOST.log.INFO.DATE.
_LOG_NAME = re.compile(
    r"\.(log|out|err|txt|jsonl|info|warning|error|fatal)\b(?!\.tfevents)|std(out|err)|^logs?(\b|_)",
    re.IGNORECASE,
)


def find_logs(folder: Path) -> list[Path]:
    """All of a run's `logs/`. Elsewhere only files named like logs, so never weights or data."""
    if (folder / "logs").is_dir() and (folder / "result.json").exists():
        folder /= "logs"
    logs = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        logs += [
            Path(parent, name) for name in names if _LOG_NAME.search(name) or folder.name == "logs"
        ]
    # is_file leaves out pipes, which would block, and dangling links.
    return sorted(log for log in logs if log.is_file())
