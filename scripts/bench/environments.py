"""An environment of its own for each large peer, made when it is first asked for."""

import fcntl
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
REQUIREMENTS = Path(__file__).with_name("requirements")


def python_for(name) -> Path:
    """The interpreter that can import the peer `name`: "tensorflow", "jax" or "torch"."""
    requirements = REQUIREMENTS / f"{name}.txt"
    wanted = requirements.read_text()
    venv = ROOT / f".venv-{name}"
    python, installed = venv / "bin" / "python", venv / "installed"
    venv.mkdir(exist_ok=True)
    with open(venv / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a second caller waits here, then finds the work done
        if not installed.exists() or installed.read_text() != wanted:
            print(f"Installing {name} in {venv.name}", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
            install = [python, "-m", "pip", "install", "--quiet", "-r", requirements]
            subprocess.run(install, check=True, stdout=sys.stderr)
            installed.write_text(wanted)
    return python
