"""The commands that do more than call one function: ``predict``, ``forecast``, ``reproduce`` and ``sweep``."""

from pathlib import Path
from typing import Any

import condensation
from condensation._report import write_picture, write_report
from condensation._terminal import remark
from condensation.core import Summary, check_writable, counted, summary_of


def printed_summary(result: Any) -> Summary:
    if isinstance(result, list):
        table = {column: [row[column] for row in result] for column in ("name", "source", "claim")}
        answer = "Run any of these experiments by its name, as in: condensation reproduce fig5"
        return Summary(answer, "Experiments", table=table, most_rows=len(result))
    if not hasattr(result, "columns"):
        return summary_of(result)
    shown = ("activation", "data", "optimizer", "width", "init_std", "verdict", "predicted_lines", "observed_lines")
    tally = ", ".join(f"{count} {verdict}" for verdict, count in result.verdict.value_counts().items())
    return Summary(
        f"Of {counted(len(result), 'check')} by training: {tally}. The CSV file gives the reason for each verdict.",
        f"Sweep: {tally}",
        {"columns": "; ".join(result["columns"].dropna().unique())},
        {name.replace("_", " "): result[name] for name in shown},
        [text for name in ("notes", "error") for text in result[name].dropna().unique() if text],
    )


def predict_orientations(*, bootstrap: int | None = None, **options: Any) -> Any:
    result = condensation.predict_orientations(**options)
    return result if bootstrap is None else result.bootstrap(n_resamples=bootstrap, rng=options.get("rng", 0))


def forecast(*, check: bool = False, **options: Any) -> Any:
    result = condensation.forecast(**options)
    return condensation.verify_forecast(result) if check else result


def reproduce(*, listing: bool = False, out: Path = Path("out/reproduce"), **options: Any) -> Any:
    from condensation.verify.experiments import EXPERIMENTS, panels_of, seed_count

    if listing:
        return [{"name": one.name, "source": one.source, "claim": one.claim} for one in EXPERIMENTS.values()]
    check_writable(out / "report.html")
    done: list[Any] = []

    def keep(outcome: Any) -> None:
        done.append(outcome)
        remark(f"{outcome}\n")
        if panels_of(outcome):
            write_picture(outcome, out / f"{outcome.name}.png")

    try:
        return condensation.reproduce(callback=keep, **options)
    finally:
        if done:
            quick = options.get("quick", False)
            summary = condensation.Reproduction(tuple(done), quick, seed_count(options.get("seeds"), quick))
            write_report(summary, out / "report.html", title="Both papers, reproduced")
            remark(f"report: {out / 'report.html'}")


def sweep(*, config: Path, csv: Path | None = None, **options: Any) -> Any:
    from condensation.verify.sweeps import read_config, write_csv

    settings: dict[str, Any] = {"out": Path("out", config.stem)} | read_config(config) | options
    check_writable(csv := csv or Path(settings["out"]).expanduser() / "sweep.csv")
    try:
        frame = condensation.sweep(**settings)
    except condensation.Interrupted as stop:
        write_csv(stop.partial, csv)
        raise
    write_csv(frame, csv)
    remark(f"table: {csv}")
    if (frame.verdict == "error").all():
        raise condensation.SettingError(f"Every run failed, the first with {frame.error[0]}")
    return frame
