"""Where a command's run goes."""

import time
from pathlib import Path

from raytrain_neuro.errors import InputError
from raytrain_neuro.runner.progress import Progress
from raytrain_neuro.runner.request import Request
from raytrain_neuro.storage import Storage


def job_working_folder() -> Path | None:
    """The copy of the working folder that `ray job submit` runs in, which is deleted after the job."""
    here = Path.cwd()
    return next((path for path in (here, *here.parents) if path.parent.name == "working_dir_files"), None)


def run_location(request: Request, progress: Progress) -> Storage:
    if request.resume and not request.out:
        raise InputError("--resume needs --out, the folder of the run to continue.")
    name = Path(request.space or request.from_run or request.init_from or "run").stem
    out = Storage.of(request.out or f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    if (temporary := job_working_folder()) and (inside := out.relative_to(Storage.of(temporary))):
        out = Storage.of("~/raytrain-neuro") / inside
        progress.notice(f"A job's working folder is deleted after it, so the run goes to {out}.")
    if not request.out:
        base, copies = out, 1
        while out.exists():
            out = base.parent / f"{base.name}-{(copies := copies + 1)}"
    return out
