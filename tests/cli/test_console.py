import os
import subprocess
import sys

from lobule.cli import console


def test_redirected_output_is_utf8_under_a_windows_code_page(tmp_path):
    program = (
        "from lobule.cli import console; console.configure_streams();"
        "console.print_table(['Case'], [['\\u0141\\u60a3']]); console.print_message('\\u2212\\u0141')"
    )
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, check=True)
    assert result.stdout.decode().split() == ["Case", "\u0141\u60a3"]
    assert result.stderr.decode().strip() == "\u2212\u0141"
    command = [sys.executable, "-m", "lobule", "models", tmp_path / "\u60a3"]
    result = subprocess.run(command, env=environment, capture_output=True, check=False)
    assert "\u60a3" in result.stderr.decode()


def test_progress_log_estimates_remaining_time(monkeypatch, capsys):
    clock = iter([0, 10, 70])
    with monkeypatch.context() as patch:
        patch.setattr(console, "time", type("Clock", (), {"monotonic": clock.__next__}))
        with console.show_progress("Analyzing") as on_progress:
            on_progress(0.1, "1 of 10")
            on_progress(0.4, "4 of 10")
    assert capsys.readouterr().err == "Analyzing: 40%, 4 of 10, 0:02:00 left\n"
