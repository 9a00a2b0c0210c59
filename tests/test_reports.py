import csv
import re
import shutil

import numpy as np
import pytest
from support import experiment, make_clients, run

import covey
from covey import aggregate, attack, client, compress, data, privacy
from covey.reports.naming import labels_of_runs

HOSTILE = '<img src=x onerror="alert(1)">$\\bad$ 病院'


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    clients = dict(zip([HOSTILE, *"bcde"], make_clients([6] * 5).values(), strict=True))
    trial = experiment(data=clients, test=clients, evaluation=covey.Evaluation(every=2, per_client=True))
    grid = {
        "seed": [0, 1],
        "attack": [attack.LabelFlip(ids=HOSTILE), attack.Custom(function=lambda honest: honest[0] / 0, count=5)],
        "aggregator": [aggregate.Mean(), aggregate.Krum(f=1), aggregate.Krum(f=2)],
    }
    return covey.sweep(
        trial, tmp_path_factory.mktemp("sweep"), grid=grid, rounds=6, resources=covey.Resources(workers=1)
    )


def sections(page):
    return re.findall(r'<section id="(\w+)"', page.read_text())


def test_the_heat_map_has_rules_by_attacks_with_the_means_over_seeds(results):
    [axes] = covey.plot(results, "heat").axes
    assert [own.get_text() for own in axes.get_yticklabels()] == ["mean", "krum(f=1)", "krum(f=2)"]
    means = [
        np.mean([own["test_accuracy"] for own in results if (own["aggregator"], own["status"]) == (rule, "done")])
        for rule in ("mean", "krum(f=1)")
    ]
    expected = [f"{means[0]:#.3g}", "diverged", f"{means[1]:#.3g}", "diverged", "invalid", "invalid"]
    assert [own.get_text() for own in axes.texts] == expected


def test_a_curve_is_the_mean_over_seeds_in_a_band_of_their_range(results):
    folders = [
        results.folder / own["folder"] for own in results if (own["aggregator"], own["status"]) == ("mean", "done")
    ]
    [axes] = covey.plot(folders, metric="test_loss").axes
    losses = np.array(
        [[own["test_loss"] for own in covey.History(folder / "metrics.jsonl")[1::2]] for folder in folders]
    )
    [line], band = axes.lines, axes.collections[0].get_paths()[0].vertices
    assert (line.get_xdata().tolist(), line.get_ydata()) == ([2, 4, 6], pytest.approx(losses.mean(0)))
    assert set(band[:, 1]) == set(losses.ravel())


def test_a_logarithmic_axis_has_plain_numbers():
    runs = [run(experiment(test=make_clients([9])[0], compressor=own), 3) for own in (None, compress.TopK(k=1))]
    figure = covey.plot(runs, "bytes")
    figure.draw_without_rendering()
    labels = [own.get_text() for own in figure.axes[0].get_xticklabels(which="both") if own.get_text()]
    assert len([float(own.replace("\N{MINUS SIGN}", "-")) for own in labels]) > 1


def test_a_curve_ends_with_the_seed_that_stopped_first(tmp_path):
    runs = [run(experiment(seed=seed), rounds, tmp_path / str(seed)) for seed, rounds in enumerate([2, 4])]
    assert covey.plot(runs).axes[0].lines[0].get_xdata().tolist() == [1, 2]


def test_the_rejections_show_whom_krum_kept(results):
    [row] = [own for own in results if (own["aggregator"], own["status"], own["seed"]) == ("krum(f=1)", "done", 0)]
    [axes] = covey.plot(results.folder / row["folder"], "rejections").axes
    is_kept = axes.images[0].get_array()[..., 0] > 0.5
    kept = [[[HOSTILE, *"bcde"][at] for at in np.flatnonzero(column)] for column in is_kept.T]
    assert kept == [own["kept"] for own in covey.History(results.folder / row["folder"] / "metrics.jsonl")]
    assert axes.get_yticklabels()[0].get_text().endswith(" *")


def test_a_page_has_only_the_sections_that_apply(tmp_path, covey_cli):
    plain = experiment(test=make_clients([9])[0])
    run(plain, 3, tmp_path / "runs/plain")
    assert sections(covey.report(tmp_path / "runs/plain", tmp_path / "a.html")) == [
        "results",
        "curves",
        "resources",
        "settings",
    ]
    sparse = run(
        plain.replace(compressor=compress.TopK(k=4), privacy=privacy.Gaussian(clip=1, noise_multiplier=1, delta=1e-5)),
        3,
        tmp_path / "runs/sparse",
    )
    status, _, errors = covey_cli("report", tmp_path / "runs", "--unprotected", "--figures", tmp_path / "figures")
    assert status == 0, errors
    assert sections(page := tmp_path / "runs/report.html") == [
        "results",
        "curves",
        "bytes",
        "privacy",
        "resources",
        "settings",
    ]
    assert "<th>compressor.k</th>" in page.read_text()
    signatures = {(own.suffix, own.read_bytes()[:4]) for own in (tmp_path / "figures").iterdir()}
    assert signatures == {(".png", b"\x89PNG"), (".pdf", b"%PDF"), (".csv", b"run,"), (".tex", b"% Ma")}
    [line] = covey.plot(sparse, "bytes", unprotected=True).axes[0].lines
    assert line.get_xdata().tolist() == pytest.approx([3 * 4 * 4 * 8 / 1e6])


def test_a_notebook_can_show_a_run_without_a_folder_and_a_split():
    assert covey.plot(run(experiment(), 2))._repr_png_()[:4] == b"\x89PNG"
    shares = covey.plot(data.partition(data.digits(), data.OneClass(clients=10))).axes[0].images[0].get_array()
    assert sorted(shares.argmax(1).tolist()) == list(range(10))
    assert shares.max(1).tolist() == [1] * 10


def test_what_cannot_be_shown_is_named(results, tmp_path, covey_cli):
    with pytest.raises(covey.SettingsError, match="'privacy' needs privacy"):
        covey.plot(results, "privacy")
    assert "holds no run" in covey_cli("report", tmp_path)[2]
    assert "Did you mean 'test_accuracy'" in covey_cli("report", results.folder, "--metric=test_acuracy")[2]
    assert "should end in .html" in covey_cli("report", results.folder, "--out", results.folder / "results.csv")[2]


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_a_browser_loads_the_page_with_no_error_and_no_request(results, tmp_path):
    from playwright.sync_api import sync_playwright

    file, events = covey.report(results, tmp_path / "report.html"), []
    assert sections(file) == [
        "results",
        "heat",
        "curves",
        "distribution",
        "rejections",
        "clients",
        "resources",
        "problems",
        "settings",
    ]
    quiet = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=shutil.which("chromium"), args=quiet) as browser,
    ):
        for width in (1366, 360):
            page = browser.new_page(viewport={"width": width, "height": 800})
            for event in ("console", "pageerror", "dialog", "requestfailed"):
                page.on(event, lambda what: events.append(what))
            page.on(
                "request",
                lambda request: request.url.startswith(("data:", file.as_uri())) or events.append(request.url),
            )
            page.goto(file.as_uri())
            page.evaluate("document.querySelectorAll('details').forEach(own => own.open = true)")
            assert page.evaluate(
                "[...document.images].every(own => own.naturalWidth > 0 && own.src.startsWith('data:'))"
            )
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert HOSTILE in page.inner_text("#settings")
    assert events == []


@pytest.fixture(scope="module")
def methods(tmp_path_factory):
    train, test = ({f"={at}_%": rows for at, rows in make_clients([12] * 15, seed=seed).items()} for seed in (0, 1))
    trial = experiment(data=train, test=test, validation=train, evaluation=covey.Evaluation(every=1, per_client=True))
    variants = {"alone": {"local_only": True}, "A&B": {}, "tuned": {"evaluation.fine_tune": client.LocalSGD(lr=0.5)}}
    options = {"grid": {"seed": [0, 1]}, "rounds": 3, "resources": covey.Resources(workers=1)}
    return covey.sweep(trial, tmp_path_factory.mktemp("methods"), variants=variants, **options)


def by_seed_and_client(results, variant, metric):
    cells = (results.folder / row["folder"] / "clients.csv" for row in results if row["variant"] == variant)
    return np.array([[float(row[metric]) for row in csv.DictReader(file.read_text().splitlines())] for file in cells])


def test_each_client_is_held_against_itself_alone(methods):
    alone, tuned = (
        by_seed_and_client(methods, "alone", "test_loss"),
        by_seed_and_client(methods, "tuned", "test_loss_fine_tuned"),
    )
    *_, pairs = covey.plot(methods, "alone", metric="test_loss").axes
    assert pairs.get_title() == "tuned"
    np.testing.assert_allclose(pairs.collections[0].get_offsets(), np.stack([alone.mean(0), tuned.mean(0)], 1))
    assert pairs.texts[0].get_text() == f"{(tuned.mean(0) < alone.mean(0)).sum()} of 15 better off"
    [axes] = covey.plot(methods, "distribution", metric="test_loss").axes
    assert axes.lines[0].get_xdata()[[0, 2]] == pytest.approx([np.sort(own)[:, -2:].mean() for own in (alone, tuned)])


def test_tables_are_saved_as_csv_and_latex_with_names_as_text(methods, tmp_path):
    for _ in range(2):
        covey.report(methods, tmp_path / "report.html", metric="test_loss", figures=tmp_path)
    results, summary, clients = (
        list(csv.DictReader((tmp_path / f"table-{name}.csv").read_text().splitlines()))
        for name in ("results", "over-clients", "by-client")
    )
    histories = [covey.History(methods.folder / row["folder"]) for row in methods if row["variant"] == "A&B"]
    best = [min(history, key=lambda line: line["validation_loss"]) for history in histories]
    expected = [np.mean([line[name] for line in best]) for name in ("round", "test_loss")]
    assert [float(results[1][name]) for name in ("best round", "test_loss there")] == pytest.approx(expected)
    losses = by_seed_and_client(methods, "A&B", "test_loss")
    assert float(summary[1]["median_sd"]) == pytest.approx(np.median(losses, 1).std(ddof=1))
    assert (clients[3]["client"], float(clients[3]["A&B"])) == ("'=3_%", pytest.approx(losses[:, 3].mean()))
    assert all(text in (tmp_path / "table-by-client.tex").read_text() for text in (r"& A\&B &", r"=3\_\% & $"))
    (tmp_path / "table-results.tex").unlink()
    with pytest.raises(covey.SettingsError, match=r"table-results\.csv exists"):
        covey.report(methods, tmp_path / "report.html", figures=tmp_path)


def test_a_private_runs_clients_are_not_named(tmp_path):
    clients = {"secret": make_clients([6])[0]}
    mechanism = privacy.Gaussian(clip=1, noise_multiplier=1, delta=1e-5)
    trial = experiment(data=clients, test=clients, evaluation=covey.Evaluation(per_client=True))
    runs = [
        run(trial.replace(privacy=mechanism), 1, tmp_path / "a"),
        run(trial.replace(test=make_clients([6])), 1, tmp_path / "b"),
    ]
    assert "secret" not in covey.report(runs, tmp_path / "report.html").read_text()
    assert "secret" in covey.report(runs, tmp_path / "report.html", unprotected=True).read_text()


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ({"/r/fedavg": (0, "a", 1), "/r/fedbn": (0, "b", 2)}, ["fedavg", "fedbn"]),
        ({"/r/lr0.1-seed0": (0, "a", 1), "/r/lr0.1-seed1": (1, "a", 1), "/r/x": (0, "b", 1)}, ["lr0.1", "lr0.1", "x"]),
        ({"/r/a/0": (0, "a", 1), "/r/a/10": (10, "a", 1), "/r/b/0": (0, "b", 1)}, ["a", "a", "b/0"]),
        ({"/r/old": (0, "a", 1), "/r/new": (0, "a", 1)}, ["old", "new"]),
        ({f"/r/{kind}{f}": (0, kind, f) for kind in "ab" for f in (1, 2)}, ["a 1", "a 2", "b 1", "b 2"]),
    ],
)
def test_runs_go_by_their_folders_unless_they_fill_a_grid(runs, expected):
    settings = [(name, dict(zip(["seed", "client", "pooled"], values, strict=True))) for name, values in runs.items()]
    assert [" ".join(labels.values()) for labels in labels_of_runs(settings)] == expected
