"""A small ext4 disk in a file, whose power can be cut."""

import os
import signal
import subprocess
from pathlib import Path

from harness import wait_for


def as_root(*command):
    sudo = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]
    advice = "these tests mount disk images, which needs loop devices, and root or sudo without a password"
    try:
        done = subprocess.run([*sudo, *command], capture_output=True, text=True, check=False)
    except FileNotFoundError as error:
        raise AssertionError(f"{advice}: {error}") from None
    assert done.returncode == 0, f"{advice}: {done.stderr}"
    return done.stdout.strip()


def freeze(program):
    """Returns once every thread has stopped, and so has left any write or sync that it was in."""

    def has_stopped():
        try:
            threads = list(Path(f"/proc/{program.process.pid}/task").iterdir())
            return all((thread / "stat").read_text().rpartition(") ")[2][0] in "TZ" for thread in threads)
        except (FileNotFoundError, ProcessLookupError):
            return False

    assert program.process.poll() is None, program.log
    program.signal(signal.SIGSTOP)
    wait_for(has_stopped, "the process to stop")


class Disk:
    """Make it before the programs that use it, so that they end before it is unmounted."""

    def __init__(self, world, mebibytes=256):
        folder = world.new_folder("disk")
        self.image, self.path = folder / "image", folder / "mounted"
        self.path.mkdir(parents=True)
        with open(self.image, "wb") as image:
            image.truncate(mebibytes << 20)
        options = f"root_owner={os.getuid()}:{os.getgid()},lazy_itable_init=0"
        as_root("mkfs.ext4", "-q", "-b", "4096", "-m", "0", "-E", options, self.image)
        world.keep(self)
        self._mount()

    def _mount(self):
        # ext4 would otherwise cover for a missing sync, every 5 s and at each rename.
        as_root("mount", "-o", "loop,commit=600,noauto_da_alloc", self.image, self.path)
        device = self.path.stat().st_dev
        self.counters = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")

    def hold_data_of(self, program):
        place = program.command.index("--data") + 1
        program.data = self.path / "postern" / "data"
        program.command[place] = str(program.data)
        return program

    def cut_power(self, program):
        """Kills the program. The disk comes back with only what had reached the device, and not the kernel's cache."""
        copy = self.image.with_name("copy")

        def copy_at_one_instant():
            before = self.counters.read_text().split()
            subprocess.run(["cp", "--sparse=always", self.image, copy], check=True)
            # Fields 4 to 8 count writes, and requests in flight.
            return before[8] == "0" and before[4:9] == self.counters.read_text().split()[4:9]

        freeze(program)
        wait_for(copy_at_one_instant, "the disk to be still")
        program.kill()
        self.close()
        copy.replace(self.image)
        self._mount()

    def fill(self):
        """Takes all the free space, as another program might. Returns the file that holds it."""
        ballast = self.path / "ballast"
        with open(ballast, "wb", buffering=0) as file:
            for size in [1 << 20, 4096]:
                try:
                    while True:
                        os.posix_fallocate(file.fileno(), ballast.stat().st_size, size)
                except OSError:
                    pass
        return ballast

    def close(self):
        # Unmounting also frees the loop device.
        if self.path.is_mount():
            as_root("umount", self.path)
