"""The rows that time a command and its Python call."""

import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import peers
from inputs import LARGE_SHAPE, SMALL_METHOD_OVERRIDES, SMALL_SHAPE, BenchmarkInputs, compute_lesion_box
from table import BenchmarkRow
from timing import LOBULE, OUTPUT_DIRECTORY, time_call, time_command

import lobule
from lobule.datasets.check import check_dataset
from lobule.evaluation.nnunet_export import export_nnunet
from lobule.simulation.cohort import simulate_cohort

REPEAT_BELOW_SECONDS = 3  # A faster command is timed three times.
ULTRASOUND_MODEL = "ultrasound-lesion"
LESION_STUDY = "duke_002"
Source = Callable[[], Any]
Peer = Callable[[BenchmarkRow, Any], None]


def create_rows(
    inputs: BenchmarkInputs,
    work: str,
    sources: Mapping[str, Source],
    get_arguments: Callable[[Any], Sequence[object]],
    call: Callable[[Any, Path], object] | None = None,
    peer: Peer | None = None,
    statuses: Container[int] = (0,),
    peer_index: int = 0,
    warm_up: bool = True,
) -> Iterator[BenchmarkRow]:
    """Yield a row for each source. Each source is ten times the size of the previous one.

    Args:
        inputs: The generated inputs.
        work: The row's label.
        sources: Input factories by name.
        get_arguments: Returns the command line for an input.
        call: The equivalent Python call, on an input and an output directory.
        peer: Times another tool on an input.
        statuses: The accepted exit statuses.
        peer_index: The index of the source on which `peer` runs.
        warm_up: Whether an untimed `call` precedes the first timed one.
    """

    def measure_row(source: Source, index: int, row: BenchmarkRow) -> None:
        argument = source()
        time_process = partial(time_command, LOBULE, *get_arguments(argument), statuses=statuses)
        row.cold_s, row.peak_mb = time_process(repeats=1)
        if is_repeated := row.cold_s < REPEAT_BELOW_SECONDS and not inputs.quick:
            row.cold_s = time_process(repeats=3)[0]
        if call:
            if warm_up and index == 0 and not inputs.quick:
                time_call(partial(call, argument), 1)
            row.warm_s = time_call(partial(call, argument), 3 if is_repeated else 1)
        if peer and (index == peer_index or inputs.quick):
            peer(row, argument)

    for index, (name, source) in enumerate(sources.items()):
        yield BenchmarkRow(work, name, partial(measure_row, source, index), tenfold=index > 0)


def create_sized_sources(
    name: str, create_input: Callable[[int], Any], smaller_size: int
) -> dict[str, Source]:
    return {name.format(size): partial(create_input, size) for size in (smaller_size, 10 * smaller_size)}


def create_simulated_sources(inputs: BenchmarkInputs) -> dict[str, Source]:
    return {
        "{2}×{1}×{0}, seven phases".format(*shape): partial(inputs.prepare_seven_phases, *shape)
        for shape in (SMALL_SHAPE, LARGE_SHAPE)
    }


def create_analyze_rows(
    inputs: BenchmarkInputs, sources: Mapping[str, Source], peer: Peer | None = None, warm_up: bool = True
) -> Iterator[BenchmarkRow]:
    def analyze_and_save(path: Path, output_directory: Path) -> None:
        lobule.analyze(path).save(output_directory)

    return create_rows(
        inputs,
        "`analyze`",
        sources,
        lambda path: ["analyze", path, "-o", OUTPUT_DIRECTORY],
        analyze_and_save,
        peer,
        warm_up=warm_up,
    )


def create_dicom_rows(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    def time_import_torch(row: BenchmarkRow, _: Path) -> None:
        row.peer, row.peer_s = "Only `import torch`", time_command(sys.executable, "-c", "import torch")[0]

    return create_analyze_rows(inputs, {"one ultrasound DICOM": lambda: inputs.scan}, time_import_torch)


def create_predict_rows(inputs: BenchmarkInputs, counts: Sequence[int], peer: Peer) -> Iterator[BenchmarkRow]:
    return create_rows(
        inputs,
        "`predict`",
        {f"{count} `test` ultrasound images": partial(inputs.prepare_images, count) for count in counts},
        lambda dataset: ["predict", ULTRASOUND_MODEL, dataset, "-o", OUTPUT_DIRECTORY],
        lambda dataset, output_directory: lobule.predict(ULTRASOUND_MODEL, dataset, output_directory),
        peer,
        peer_index=len(counts) - 1,
    )


def create_real_study_rows(inputs: BenchmarkInputs, name: str) -> Iterator[BenchmarkRow]:
    sources = {f"MRI study `{name}`": lambda: inputs.prepare_study(name) / name}
    return create_analyze_rows(inputs, sources, partial(peers.time_nnunet_3d, inputs))


def create_compare_rows(inputs: BenchmarkInputs, sources: Mapping[str, Source]) -> Iterator[BenchmarkRow]:
    def list_mask_directories(count: int) -> list[Path]:
        return sorted(inputs.prepare_predictions(count).iterdir())

    def time_evaluate(row: BenchmarkRow, count: int) -> None:
        arguments = ["--predictions", list_mask_directories(count)[0], inputs.prepare_images(count)]
        row.peer = "`evaluate` of one of the directories"
        row.peer_s = time_command(LOBULE, "evaluate", *arguments, "-o", OUTPUT_DIRECTORY)[0]

    return create_rows(
        inputs,
        "`compare`, two directories of masks",
        sources,
        lambda count: [
            "compare",
            *list_mask_directories(count),
            inputs.prepare_images(count),
            "-o",
            OUTPUT_DIRECTORY,
        ],
        lambda count, output_directory: lobule.compare(
            list_mask_directories(count), inputs.prepare_images(count), output_directory
        ),
        time_evaluate,
    )


def create_lesion_study_rows(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Yield the rows of a real MRI study with a lesion."""

    def time_without_radiomics(row: BenchmarkRow, study: Path) -> None:
        row.peer = "The command without `--radiomics`"
        row.peer_s = time_command(LOBULE, "analyze", study, "-o", OUTPUT_DIRECTORY, repeats=1)[0]

    yield from create_real_study_rows(inputs, LESION_STUDY)
    yield from create_rows(
        inputs,
        "`analyze --radiomics`",
        {f"MRI study `{LESION_STUDY}`": lambda: inputs.prepare_study(LESION_STUDY) / LESION_STUDY},
        lambda study: ["analyze", study, "--radiomics", "-o", OUTPUT_DIRECTORY],
        peer=time_without_radiomics,
    )


def create_ultrasound_rows(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    yield from create_dicom_rows(inputs)
    yield from create_analyze_rows(inputs, create_sized_sources("cine of {} frames", inputs.prepare_cine, 30))
    screens = {"1214×682 screenshot": 1214, "4K screenshot": 3840}
    yield from create_analyze_rows(
        inputs, {name: partial(inputs.prepare_screenshot, width) for name, width in screens.items()}
    )
    cohorts = create_sized_sources(
        "{} ultrasound images", lambda count: inputs.prepare_images(count) / "manifest.csv", 24
    )
    yield from create_rows(
        inputs, "`analyze`", cohorts, lambda manifest: ["analyze", manifest, "-o", OUTPUT_DIRECTORY]
    )
    yield from create_predict_rows(inputs, [24, 237], partial(peers.time_nnunet_2d, inputs))
    yield from create_rows(
        inputs,
        "`evaluate`",
        cohorts,
        lambda dataset: ["evaluate", ULTRASOUND_MODEL, dataset, "--include-seen", "-o", OUTPUT_DIRECTORY],
        lambda dataset, output_directory: lobule.evaluate(
            ULTRASOUND_MODEL, dataset, output_directory, include_seen=True
        ),
    )


def create_mri_rows(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    yield from create_real_study_rows(inputs, "siemens_axial")
    yield from create_analyze_rows(inputs, studies := create_simulated_sources(inputs))
    get_small_study = partial(inputs.prepare_seven_phases, *SMALL_SHAPE)
    yield from create_rows(
        inputs,
        "`analyze --lesions`",
        create_sized_sources(
            "mask of {} lesions", lambda count: inputs.prepare_lesion_mask(count) / "mask.nii.gz", 10
        ),
        lambda mask: ["analyze", get_small_study(), "--lesions", mask, "-o", OUTPUT_DIRECTORY],
        lambda mask, output_directory: lobule.analyze(get_small_study(), lesions=mask).save(output_directory),
    )
    yield from create_rows(
        inputs,
        "`evaluate --predictions`",
        create_sized_sources("512×512×200 mask of {} lesions", inputs.prepare_scored_lesions, 50),
        lambda dataset: [
            "evaluate",
            "--predictions",
            dataset / "predictions",
            dataset,
            "-o",
            OUTPUT_DIRECTORY,
        ],
        lambda dataset, output_directory: lobule.evaluate(
            None, dataset, output_directory, predictions=dataset / "predictions"
        ),
    )
    yield from create_rows(
        inputs,
        "`ftv`",
        studies,
        lambda study: ["ftv", study, "--voi", *compute_lesion_box(), "-o", OUTPUT_DIRECTORY],
        lambda study, output_directory: lobule.ftv(study, compute_lesion_box()).save(output_directory),
    )
    yield from create_rows(
        inputs,
        "`change`, one study as both visits",
        studies,
        lambda study: ["change", study, study],
        lambda study, _: lobule.change(study, study),
    )


def create_import_rows(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    def list_studies(directory: Path) -> list[Path]:
        return sorted(directory.iterdir())

    studies = create_sized_sources("{} × `siemens_axial`'s images", inputs.prepare_study_copies, 1)
    yield from create_rows(
        inputs,
        "`inspect`, `lobule.read`",
        studies,
        lambda directory: ["inspect", directory],
        lambda directory, _: [lobule.read(study) for study in list_studies(directory)],
        peers.time_pydicom_headers,
    )
    yield from create_rows(
        inputs,
        "`convert`",
        studies,
        lambda directory: ["convert", directory, "-o", OUTPUT_DIRECTORY],
        lambda directory, output_directory: [
            lobule.convert(study, output_directory / study.name) for study in list_studies(directory)
        ],
        peers.time_dcm2niix,
    )


def create_data_rows(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    cohorts = create_sized_sources(
        "{} ultrasound images", inputs.prepare_images, 23
    )  # more would repeat images
    yield from create_rows(
        inputs,
        "`dataset check`",
        cohorts,
        lambda dataset: ["dataset", "check", dataset],
        lambda dataset, _: check_dataset(dataset),
        statuses=(0, 1),  # 1 means that the data set has a problem.
    )
    yield from create_rows(
        inputs,
        "`dataset export`",
        cohorts,
        lambda dataset: ["dataset", "export", dataset, "-o", OUTPUT_DIRECTORY],
        export_nnunet,
    )
    yield from create_rows(
        inputs,
        "`simulate`",
        create_sized_sources("{} × four sequences, 2 mm", int, 1),
        lambda count: ["simulate", "--count", count, "--pixel-mm", 2, "-o", OUTPUT_DIRECTORY],
        lambda count, output_directory: simulate_cohort(output_directory, count, pixel_mm=2),
    )


def create_training_rows(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    from lobule.nnunet_import.convert import import_nnunet

    options = [argument for setting in SMALL_METHOD_OVERRIDES for argument in ("--set", setting)]
    yield from create_rows(
        inputs,
        "`train`, two steps of a small network",
        create_sized_sources("{} ultrasound images", inputs.prepare_images, 24),
        lambda dataset: ["train", "res-scab-unet", dataset, *options, "-o", OUTPUT_DIRECTORY],
        lambda dataset, output_directory: lobule.train(
            "res-scab-unet", dataset, output_directory, overrides=SMALL_METHOD_OVERRIDES
        ),
    )
    yield from create_compare_rows(inputs, create_sized_sources("{} ultrasound images", int, 24))
    yield from create_rows(
        inputs,
        "`explain`",
        {"one ultrasound image": lambda: inputs.prepare_method_model() / "model"},
        lambda model: ["explain", model, inputs.prepare_images(24), "-o", OUTPUT_DIRECTORY],
        lambda model, output_directory: lobule.explain(model, inputs.prepare_images(24), output_directory),
    )
    yield from create_rows(
        inputs,
        "`import-nnunet`",
        {
            "a 3D network of 0.6 million weights": partial(inputs.prepare_nnunet_results, 10),
            "5.6 million weights": partial(inputs.prepare_nnunet_results, 32),
        },
        lambda directory: ["import-nnunet", directory, "-o", OUTPUT_DIRECTORY],
        import_nnunet,
    )


@contextmanager
def serve_archive() -> Iterator[str]:
    """Run a loopback PACS that acknowledges and discards each object, and yield its URL."""
    from pynetdicom import AE, AllStoragePresentationContexts, evt

    entity = AE("ARCHIVE")
    entity.supported_contexts = AllStoragePresentationContexts
    server = entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=[(evt.EVT_C_STORE, lambda _: 0)])
    try:
        yield f"dicom://ARCHIVE@127.0.0.1:{server.server_address[1]}"
    finally:
        server.shutdown()


def create_other_rows(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    def measure_send(count: int, row: BenchmarkRow) -> None:
        directory = inputs.prepare_results(count)
        with serve_archive() as url:
            row.cold_s, row.peak_mb = time_command(LOBULE, "send", directory, "--to", url, repeats=1)
            deliveries = []
            row.warm_s = time_call(lambda _: deliveries.extend(lobule.send(directory, url)))
            assert not any(delivery.error for delivery in deliveries)

    for count in (3, 30):
        yield BenchmarkRow(
            "`send`", f"{count} cases, to this machine", partial(measure_send, count), tenfold=count > 3
        )
    yield from create_rows(
        inputs, "`demo`", {"its examples": list}, lambda _: ["demo", "-o", OUTPUT_DIRECTORY]
    )
    for argument in ("models", "recipes", "--help"):
        yield from create_rows(inputs, f"`{argument}`", {"none": partial(list, [argument])}, list)
