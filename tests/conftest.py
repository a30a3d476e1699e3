import os
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings
from support.inference import disable_spinning, memoize_sessions
from support.synthetic import write_dataset

from lobule.cli.app import main
from lobule.simulation.ultrasound import on_screen, simulate_ultrasound

# The same examples on every run, however slow the machine.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def onnx_runtime_settings():
    with pytest.MonkeyPatch.context() as patch:
        disable_spinning(patch)
        memoize_sessions(patch)
        yield


@pytest.fixture(scope="session")
def data():
    """The directory of real data."""
    directory = Path(os.environ.get("LOBULE_DATA", "absent")).resolve()
    if not directory.is_dir():
        pytest.skip("set LOBULE_DATA to test on real data")
    return directory


@pytest.fixture
def run(capsys):
    """Run the command line in this process."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=exit.value.code, out=out, err=err)

    return run_command


@pytest.fixture(scope="session")
def phantom():
    return simulate_ultrasound(0)


@pytest.fixture(scope="session")
def screen(phantom):
    return on_screen(phantom)


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("dataset"))


@pytest.fixture(scope="session")
def studies(data, tmp_path_factory):
    """The real MRI studies, unpacked once for all test processes. Tests must not change them."""
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent
    directory = base_directory / "real-studies"
    with FileLock(base_directory / "real-studies.lock"):
        if not directory.exists():
            staging_directory = tmp_path_factory.mktemp("studies")
            for archive in (data / "mri/studies").glob("*.tar.xz"):
                with tarfile.open(archive) as opened:
                    opened.extractall(staging_directory, filter="data")
            staging_directory.rename(directory)
    return directory
