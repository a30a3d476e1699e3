import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from lobule.core.extras import hide_modules


def test_hide_modules_affects_only_its_thread_and_block(tmp_path, monkeypatch):
    (tmp_path / "optional_module.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    finders = list(sys.meta_path)
    with hide_modules("optional_module"), ThreadPoolExecutor(1) as pool:
        with pytest.raises(ModuleNotFoundError):
            import optional_module  # noqa: F401
        assert pool.submit(find_spec, "optional_module").result()
    assert find_spec("optional_module") and sys.meta_path == finders
