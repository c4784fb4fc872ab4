import os
import subprocess
from datetime import UTC, datetime

import pyarrow.parquet as pq
import pytest

from scripts.git_corpus import clean, main

DAY = 86_400
JANUARY = 1_577_836_800  # 2020-01-01


def repository(path, commits):
    path.mkdir()
    quiet = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull}
    subprocess.run(["git", "init", "-q"], cwd=path, check=True, env=quiet)
    for name, email, day, subject in commits:
        fields = {"NAME": name, "EMAIL": email, "DATE": f"@{JANUARY + day * DAY} +0900"}
        who = {f"GIT_{role}_{key}": v for role in ("AUTHOR", "COMMITTER") for key, v in fields.items()}
        subprocess.run(
            ["git", "commit", "-q", "--allow-empty", "-m", subject], cwd=path, check=True, env=quiet | who
        )
    return str(path)


def test_two_repositories_become_one_pseudonymised_corpus(tmp_path, capsys):
    shared = (
        "Author One",
        "one@example.org",
        0,
        "Add the first parser rule (#12)\n\nA body that is left out",
    )
    first = repository(
        tmp_path / "first",
        [
            shared,
            ("Author Two", "two@example.org", 2, "Speed up the café cache, thanks @one"),
            ("Author Two", "two@example.org", 3, "Fix typo"),
            ("helper[bot]", "ci@example.org", 4, "Bump the version of a library"),
            ("Author Two", "two@example.org", 5, "Merge branch 'main' into the fix"),
            ("Author Two", "two@example.org", -18_000, "Made with an unset clock"),
        ],
    )
    second = repository(
        tmp_path / "second",
        [
            shared,
            ("author one", "other@example.org", 1, "Undo the change Author Two made"),  # same name
            ("alias", "OTHER@example.org", 6, "Keep this with the first author"),  # same address
            ("alias", "three@example.org", 7, "A short name joins no authors"),
        ],
    )
    assert main([first, second, "--out", str(tmp_path / "out.parquet")]) == 0
    rows = [tuple(row.values()) for row in pq.read_table(tmp_path / "out.parquet").to_pylist()]
    assert rows == [
        ("d00001", datetime(2020, 1, 1, tzinfo=UTC), "Add the first parser rule"),
        ("d00001", datetime(2020, 1, 2, tzinfo=UTC), "Undo the change made"),
        ("d00002", datetime(2020, 1, 3, tzinfo=UTC), "Speed up the café cache"),
        ("d00001", datetime(2020, 1, 7, tzinfo=UTC), "Keep this with the first author"),
        ("d00003", datetime(2020, 1, 8, tzinfo=UTC), "A short name joins no authors"),
    ]
    printed = capsys.readouterr().out
    for reason in ("by bots", "merges", "with an implausible date", "outside 4 to 30 words", "duplicates"):
        assert f"1 {reason}" in printed


@pytest.mark.parametrize(
    ("subject", "expected"),
    [
        ("See https://example.org/a?b for the cause", "See for the cause"),
        ("Mail <one@example.org> on failure", "Mail on failure"),
        ("Fix the build Signed-off-by: Someone", "Fix the build"),
        ("Fix the build (patch by someone)", "Fix the build"),
        ("Fix the build [someone]", "Fix the build"),
        ("[ci skip] Fix the build", "Fix the build"),
        ("[Router] Read params[:id] from AUTHOR ONE once", "[Router] Read params[:id] from once"),
        ("The author field holds one name", "The author field holds one name"),
    ],
)
def test_cleaning(subject, expected):
    assert clean(subject, {("author", "one"), ("field",)}) == expected


def test_bad_input_writes_nothing(tmp_path, capsys):
    out = tmp_path / "out.parquet"
    short = repository(tmp_path / "short", [("Author One", "one@example.org", 0, "Fix")])
    for source, message in ((str(tmp_path / "absent"), "Cannot read"), (short, "None of the 1 commits")):
        assert main([source, "--out", str(out)]) == 2
        assert message in capsys.readouterr().err
        assert not out.exists()
    out.write_text("mine")
    assert main([short, "--out", str(out)]) == 2
    assert out.read_text() == "mine"
