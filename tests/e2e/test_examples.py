"""The examples run as their README says, tell the story they promise, and leave nothing behind."""

import os
import signal
import subprocess
from contextlib import suppress

import pytest
from harness import BINARIES, ENVIRONMENT, ROOT

STORIES = {
    "expose-a-service": [
        '{"hats": 12, "scarves": 4}',
        "HTTP 401",
        '"state":"queued"',
        '{"reserved": "hats", "for": "web-shop", "left": 11}',
    ],
    "offline-orders": [
        "order 1: HTTP 201",
        "order 2: HTTP 202",
        '"waiting":2',
        "in order:\n    order 1: a hat\n    order 2: two scarves\n    order 3: an umbrella\n",
    ],
    "cache-invalidation": [
        'paris-web heard "cache:user:42","changed"',
        'lima-web heard "cache:user:42","changed"',
        'paris-web heard "cache:user:43","changed"',
        "Server closed the connection",
    ],
}


@pytest.mark.parametrize("name", sorted(script.parent.name for script in ROOT.glob("examples/*/run")))
def test_an_example_tells_its_story_and_cleans_up(tmp_path, name):
    env = ENVIRONMENT | {"PATH": f"{BINARIES.resolve()}{os.pathsep}{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([ROOT / "examples" / name / "run"], cwd=tmp_path, env=env, process_group=0, **pipes) as run:
        try:
            story, errors = run.communicate(timeout=150)
            with pytest.raises(ProcessLookupError):
                os.killpg(run.pid, 0)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
    assert (run.returncode, errors) == (0, ""), story
    assert list(tmp_path.iterdir()) == []
    for line in STORIES[name]:
        assert line in story
        story = story.partition(line)[2]
