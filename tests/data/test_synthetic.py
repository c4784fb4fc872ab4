import functools
import hashlib
import re
import subprocess
import sys
from collections import Counter
from datetime import datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2_contingency

from cfl.data.synthetic import START, VERSION, SyntheticOptions, generate
from cfl.data.synthetic.grammar import load_grammar
from cfl.data.synthetic.stream import choose
from cfl.data.synthetic.world import Trending
from cfl.errors import CflError

WEEK = timedelta(weeks=1)


def small(seed=0, start=START, weeks=2, **options):
    options = SyntheticOptions(**{"devices": 50, "warmup_weeks": 1} | options)
    return generate(options, seed=seed, start=start, end=start + weeks * WEEK)


@functools.cache
def year(drift):
    """The default stream, with its 5-week windows numbered from 1."""
    rows = small(weeks=50, devices=1000, warmup_weeks=10, drift=drift).to_pandas()
    return rows.assign(window=(rows.timestamp - START) // (5 * WEEK) + 1)


def window(drift, number):
    return year(drift)[year(drift).window == number]


def trigrams(texts):
    return [
        gram for words in map(str.split, texts) for gram in zip(words, words[1:], words[2:], strict=False)
    ]


def unseen_share(known_texts, texts):
    known = set(trigrams(known_texts))
    return np.mean([gram not in known for gram in trigrams(texts)])


def test_rows_are_ordered_and_fill_the_range_exactly():
    rows = small(weeks=1.5, devices=500)
    assert [str(kind) for kind in rows.schema.types] == ["string", "timestamp[us, tz=UTC]", "string"]
    times = rows["timestamp"].to_pylist()
    assert times == sorted(times)
    assert timedelta(0) <= times[0] - (START - WEEK) < timedelta(hours=1)
    assert timedelta(0) < START + 1.5 * WEEK - times[-1] < timedelta(hours=1)


def test_text_is_plain_words():
    assert year(1).text.str.fullmatch(r"[a-z]+( [a-z]+)+").all()


def test_rows_change_only_with_the_version():
    digest = hashlib.sha256(repr([(r["device_id"], r["text"]) for r in small().to_pylist()]).encode())
    assert (VERSION, digest.hexdigest()[:12]) == (1, "fc07052dbb30")
    assert small(seed=1) != small()


def test_a_week_does_not_depend_on_the_range_around_it():
    longer = small(weeks=4, warmup_weeks=3).to_pandas()
    inside = longer[(longer.timestamp >= START - WEEK) & (longer.timestamp < START + 2 * WEEK)]
    pd.testing.assert_frame_equal(inside.reset_index(drop=True), small().to_pandas())


def test_zones_name_the_same_instant():
    assert small(start=datetime(2024, 1, 1)) == small()
    assert small(start=START.astimezone(timezone(timedelta(hours=-5)))) == small()


def test_weeks_without_any_request():
    assert small(devices=1, rate=1e-9).num_rows == 0


def test_activity_is_heavy_tailed_around_the_rate():
    counts = np.sort(year(0).device_id.value_counts().to_numpy())
    assert counts.sum() / 1000 / 60 == pytest.approx(4.0, rel=0.15)
    # A log-normal's top tenth holds Φ(σ − 1.2816) of the total: 0.467 at σ = 1.2.
    assert counts[-100:].sum() / counts.sum() == pytest.approx(0.467, abs=0.06)


@pytest.mark.parametrize(("drift", "low", "high"), [(0, 0, 0), (1, 0.1, 0.4)])
def test_busy_devices_come_and_go_only_with_drift(drift, low, high):
    for here, there in ((1, 7), (7, 1)):
        counts = window(drift, here).device_id.value_counts()
        absent = ~counts.index[counts >= 30].isin(window(drift, there).device_id)
        assert low <= absent.mean() <= high


@pytest.mark.parametrize("feature", ["device", "first words", "last words"])
def test_drift_zero_is_stationary_and_drift_one_is_not(feature):
    def p_value(rows):
        pattern = {"first words": r"^(\w+ \w+)", "last words": r"(\w+ \w+)$"}.get(feature)
        values = rows.text.str.extract(pattern)[0] if pattern else rows.device_id
        table = pd.crosstab(values, rows.window)
        return chi2_contingency(table[table.sum(axis=1) >= 100]).pvalue

    assert p_value(year(0)) > 0.001
    assert p_value(year(1)) < 1e-100


def test_one_window_does_not_hold_the_language_and_drift_adds_more():
    still = unseen_share(window(0, 1).text, window(0, 6).text)
    assert still > 0.05
    assert unseen_share(window(1, 1).text, window(1, 6).text) > still + 0.15


def test_labels_leave_the_rows_alone_and_fit_them():
    span = {"seed": 0, "start": START, "end": START + timedelta(weeks=4)}
    plain, labelled = (generate(SyntheticOptions(devices=300), **span, labelled=on) for on in (False, True))
    assert labelled.drop_columns(["intent", "domain"]).equals(plain)
    rows = labelled.to_pandas()
    assert (rows.intent.nunique(), rows.domain.nunique()) == (72, 16)
    for words, intent in (
        (" dice", "games_dice"),
        ("the volume", "music_set_volume"),
        ("did i", "health_activity"),
    ):
        assert set(rows.intent[rows.text.str.contains(words)]) == {intent}


def test_trends_are_made_of_words_from_the_warm_up():
    rows = year(1)
    known = set(" ".join(rows[rows.window < 1].text).split())
    later = Counter(" ".join(rows[rows.window >= 1].text).split())
    assert len(later) > 1000
    assert sum(count for word, count in later.items() if word not in known) / later.total() < 0.005


def test_seasons_follow_the_calendar():
    rows = year(1)
    for phrase, peak in (("halloween", 10), ("sun cream", 7), ("easter sunday", 4)):
        months = rows[rows.text.str.contains(phrase)].timestamp.dt.month
        assert months.between(peak - 1, peak + 1).mean() > 0.75  # a quarter without seasons
    july = " ".join(small(start=datetime(2030, 7, 10), devices=1000)["text"].to_pylist())
    assert july.count("sun cream") > 5 * july.count("snow boots") + 5


def test_a_title_rises_and_fades():
    songs = Trending(load_grammar(), "song", seed=0)
    newest = next(phrase for phrase in reversed(songs.at(1)[0]) if "album" not in phrase)
    weight = [dict(zip(*songs.at(week), strict=True)).get(newest, 0) for week in range(-5, 45)]
    assert not any(weight[:6])
    assert 6 <= np.argmax(weight) <= 15
    assert weight[35] < max(weight) / 50
    assert weight[-1] == 0


def test_devices_keep_their_habits():
    busy = year(0).device_id.value_counts().index[:20]
    early, late = (
        {d: rows.text[rows.device_id == d][:100] for d in busy} for rows in (window(0, 1), window(0, 9))
    )
    for device, other in zip(busy, np.roll(busy, 1), strict=True):
        assert unseen_share(early[device], late[device]) < unseen_share(early[other], late[device])


def test_choose_is_the_inverse_distribution_function():
    weights = [np.array([1.0, 3.0]), np.array([5.0]), np.array([1.0, 1.0, 2.0])]
    groups = np.array([0, 0, 0, 1, 2, 2, 2, 2])
    at = np.array([0, 0.24, 0.26, 0.5, 0, 0.3, 0.6, np.nextafter(1, 0)])
    assert choose(weights, groups, at).tolist() == [0, 0, 1, 2, 3, 4, 5, 5]


@pytest.mark.parametrize(
    "options",
    [{"devices": 0}, {"drift": -1}, {"drift": np.nan}, {"rate": 0}, {"rate": 1e9}, {"warmup_weeks": -1}],
    ids=str,
)
def test_bad_options_name_their_flag(options):
    with pytest.raises(CflError, match=re.escape(f"--data.synthetic.{next(iter(options))}")):
        small(**options)


def test_the_options_import_nothing_heavy():
    code = (  # jsonargparse runs a module's TYPE_CHECKING imports when it reads a signature
        "import sys, jsonargparse; from cfl.data.synthetic import SyntheticOptions;"
        "jsonargparse.ArgumentParser().add_class_arguments(SyntheticOptions);"
        "sys.exit('pyarrow' in sys.modules or 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
