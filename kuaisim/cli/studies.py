"""The `kuaisim study` commands."""

from collections import defaultdict
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kuaisim.cli.output import Json, Rerun, show, stderr
from kuaisim.cli.progress import print_failure, reporting_progress
from kuaisim.cli.run_output import ui_command

if TYPE_CHECKING:
    from kuaisim.extras.studies.results import StudyResult
    from kuaisim.platform.config.run_config import RunConfig

app = typer.Typer(
    help="Test how far simulators, sparse data and off-policy estimators can be trusted.",
    no_args_is_help=True,
)

Out = Annotated[str, typer.Option(help="The storage for the page, the results and MLflow's runs.")]
Settings = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="The study's settings.")
]


@app.command(short_help="Write the page that says what a simulator is good for.")
def fidelity(
    simulator: Annotated[str, typer.Argument(help="A simulator's folder or URI.")],
    json: Json = False,
) -> None:
    """Write the page that `fit` writes, for a simulator that was saved from Python."""
    from kuaisim.core.paths import Location
    from kuaisim.core.serialization import PAGE
    from kuaisim.reporting.fidelity.evidence import Evidence
    from kuaisim.reporting.fidelity.judgement import judge
    from kuaisim.reporting.fidelity.layout import fidelity_page, fidelity_text
    from kuaisim.reporting.fidelity.weaknesses import weaknesses
    from kuaisim.simulator.simulator import load_simulator

    evidence = Evidence.of(load_simulator(simulator))
    file = Location.of(simulator) / PAGE
    file.write(fidelity_page(evidence).encode())
    document = {
        "page": str(file),
        "judgement": asdict(judge(evidence)),
        "weaknesses": weaknesses(evidence),
    }
    show(document, json, [*fidelity_text(evidence), f"\nThe fidelity report is {file}"])


@app.command(short_help="Test whether simulators rank policies correctly.")
def simulators(
    settings: Settings = None,
    data: Annotated[str | None, typer.Option(help="A real log, as `fit` takes it.")] = None,
    kuairec: Annotated[str | None, typer.Option(help="KuaiRec's folder.")] = None,
    out: Out = "runs",
    rerun: Rerun = False,
    json: Json = False,
) -> None:
    """Compare the response models, and test whether each ranks policies as the truth does."""
    from kuaisim.extras.studies.simulators.findings import REWARD
    from kuaisim.extras.studies.simulators.study import SimulatorsStudy, run_study

    study = SimulatorsStudy.parse(_parse_settings(settings, out))
    with reporting_progress(REWARD, rerun) as reporter:
        result = run_study(data, kuairec, study, reporter, rerun)
    _show_result(result, study, json)


@app.command(short_help="Test whether sparse data picks the wrong recommender.")
def kuairec(
    data: Annotated[str, typer.Argument(help="KuaiRec's folder, or one with label tables.")],
    settings: Settings = None,
    method: Annotated[
        list[str] | None, typer.Option(help="A custom method to add, as package.module:Class.")
    ] = None,
    out: Out = "runs",
    rerun: Rerun = False,
    json: Json = False,
) -> None:
    """Test whether sparse, biased data picks the wrong conversational recommender."""
    from kuaisim.extras.studies.kuairec.study import KuaiRecStudy, run_study

    given = _parse_settings(settings, out)
    methods = [*KuaiRecStudy.parse(given).methods, *(method or ())]
    study = KuaiRecStudy.parse(given | {"methods": methods})
    with reporting_progress("", rerun) as reporter:
        result = run_study(data, study, reporter, rerun)
    _show_result(result, study, json)


@app.command(short_help="Measure the errors of the off-policy estimators.")
def estimators(
    settings: Settings = None,
    simulator: Annotated[
        str | None, typer.Option(help="A simulator's folder or URI. By default, a synthetic one.")
    ] = None,
    out: Out = "runs",
    rerun: Rerun = False,
    json: Json = False,
) -> None:
    """Measure each off-policy estimator's error against the simulator's true values."""
    from kuaisim.extras.studies.estimators.study import EstimatorsStudy, run_study

    study = EstimatorsStudy.parse(_parse_settings(settings, out))
    with reporting_progress("", rerun) as reporter:
        result = run_study(simulator, study, reporter, rerun)
    _show_result(result, study, json)


def _parse_settings(settings: list[str] | None, out: str) -> dict[str, Any]:
    from kuaisim.platform.config.experiment import as_mapping

    return {"storage": out, **as_mapping(settings or [])}


def _show_result(result: "StudyResult", study: "RunConfig", json: bool) -> None:
    document = result.document | {"failures": [asdict(failure) for failure in result.failures]}
    if not result.failures:
        links = [f"The page is {document['page']}", f"See the runs with: {ui_command(study)}"]
        show(document, json, [*result.tables, *links])
        return
    show(document, json, [])
    by_error = defaultdict(list)
    for failure in result.failures:
        by_error[failure.error].append(failure)
    for error, (first, *others) in by_error.items():
        names = f"{first.name} and {len(others)} more" if others else first.name
        print_failure(names, error, first.traceback)
    stderr.print("What finished is kept, and the same command does the rest.")
    raise typer.Exit(1)
