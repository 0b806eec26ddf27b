"""A process with the files that the agent would give its pod. No Kubernetes takes part."""

import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MIB = 1 << 20
HERE = Path(__file__).resolve().parent
LIBRARY = "libvramshare_preload.so"
CARD = os.environ["CUDA_VISIBLE_DEVICES"]
SECONDS = 150


class Failed(Exception):
    """A check has not passed."""


def report(part: str, name: str, needs: str, check: Callable[[], str]) -> None:
    """Runs a check that needs a Python package, and prints its line."""
    verdict, seen = "MISSING", f"python3 has no {needs}"
    if importlib.util.find_spec(needs):
        try:
            verdict, seen = "PASS", check()
        except Failed as failure:
            verdict, seen = "FAIL", str(failure)
    sys.stdout.write(f"{verdict} {part} {name}: {seen}\n")


def ask(query: str) -> list[list[str]]:
    """The card's rows of an nvidia-smi query whose first field is the UUID."""
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    lines = subprocess.check_output(command, text=True, timeout=20).splitlines()
    return [line.split(", ")[1:] for line in lines if line.startswith(CARD)]


def card_mib(field: str) -> int:
    return int(ask(f"--query-gpu=uuid,memory.{field}")[0][0])


@dataclass(frozen=True)
class Share:
    """The overhead and the allowance are in bytes."""

    mib: int
    overhead: int = 0
    allowance: int = 0

    def write(self, folder: Path) -> None:
        size = self.mib * MIB
        lines = f"container 0\noverhead {self.overhead}\nallowance {self.allowance}\n"
        (folder / "limits").write_text(f"{lines}{CARD} {size} {size}\n")
        (folder / "usage").write_bytes(bytes(MIB))


@dataclass(frozen=True)
class Turns:
    """The guarantee and the limit are in percent. Pods with one `file` take turns together."""

    file: Path
    pod: int
    guarantee: int
    limit: int

    def write(self, folder: Path) -> None:
        terms = f"guarantee {self.guarantee * 10_000}\nlimit {self.limit * 10_000}"
        (folder / "compute").write_text(f"pod {self.pod}\n{terms}\n{CARD}\n")
        (folder / "budgets").write_bytes(bytes(256))
        (folder / "turns.0").symlink_to(self.file)


@contextmanager
def files(terms: Share | Turns | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        if terms:
            shutil.copy(HERE / "lib" / LIBRARY, name)
            terms.write(Path(name))
        yield Path(name)


def ours(program: str, *arguments: str) -> list[str]:
    libraries = f"{HERE}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}"
    loader = [f"{HERE}/lib/loader", "--library-path", libraries]
    return [*loader, f"{HERE}/bin/{program}", *arguments]


def probe(folder: Path, *task: str) -> subprocess.CompletedProcess[bytes]:
    libraries = "libcuda.so.1", "libnvidia-ml.so.1"
    command = ours("vramshare-probe", str(folder), *libraries, *task)
    command = ["timeout", "-s", "KILL", "60", *command]
    return subprocess.run(command, capture_output=True, check=False)


def measure_costs() -> tuple[int, int]:
    """What a process takes beyond our count, in bytes: the part that NVML charges to it, and the rest."""
    with files(Share(1536)) as folder:
        said = probe(folder)
    for line in said.stdout.splitlines():
        if line.startswith(b'{"measured"'):
            costs = json.loads(line)["measured"]
            return costs["overhead"], costs.get("uncharged", 0)
    return 0, 0


@dataclass
class Pod:
    """Its program says lines of JSON, and waits after each for one in return."""

    folder: Path
    process: subprocess.Popen[str]
    log: Path

    def hear(self) -> Any:
        for line in self.process.stdout or []:
            if line.startswith("{"):
                return json.loads(line)
        if self.process.wait() == -signal.SIGKILL:
            raise Failed(f"it did not end within {SECONDS} s")
        lines = self.log.read_text(errors="replace").splitlines()
        errors = [line for line in lines if re.match(r"[\w.]*Error\b", line)] or lines
        ending = f"it ended with status {self.process.wait()}"
        raise Failed(errors[-1][:160] if errors else ending)

    def tell(self, message: Any = None) -> None:
        with suppress(BrokenPipeError):
            print(json.dumps(message), file=self.process.stdin, flush=True)

    def pids(self) -> list[int]:
        found = []
        for environment in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if f"POD={self.folder}\0".encode() in environment.read_bytes():
                    found.append(int(environment.parent.name))
        return found

    def reported(self) -> list[int]:
        """NVML's MiB for each of its processes, read from outside."""
        own, rows = self.pids(), ask("--query-compute-apps=gpu_uuid,pid,used_memory")
        return [int(mib) for pid, mib in rows if int(pid) in own and mib.isdigit()]

    def kill(self) -> None:
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@contextmanager
def start(
    name: str, terms: Share | Turns | None, program: list[str], **variables: str
) -> Iterator[Pod]:
    """Runs one of our Python files. With no terms it does not load the library."""
    log = Path(sys.argv[1], f"{name}.log")
    with files(terms) as folder, log.open("w") as errors:
        preloads = [str(folder / LIBRARY)] if terms else []
        variables |= {
            "POD": str(folder),
            "LD_PRELOAD": " ".join([*preloads, os.environ.get("LD_PRELOAD", "")]),
            "OMP_NUM_THREADS": "1",
        }
        process = subprocess.Popen(
            [sys.executable, str(HERE / program[0]), *program[1:]],
            env=os.environ | variables,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
        )
        pod = Pod(folder, process, log)
        deadline = threading.Timer(SECONDS, pod.kill)
        deadline.start()
        try:
            yield pod
        finally:
            deadline.cancel()
            process.kill()
            pod.kill()
            process.wait()
