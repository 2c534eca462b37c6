"""The body of `wfm inspect`: a summary of a raw file or of an output directory.

Each kind imports its dependencies on demand, so that inspecting a raw file does not import JAX.
"""

from collections.abc import Mapping
from typing import Any

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.manifests import has_manifest, read_manifest
from wfm_jax.core.paths import Path, PathLike, to_path

_MANIFEST_KINDS = ("dataset", "mixture", "run", "folds", "export", "study", "risk")
_SUMMARY_KEYS = ("design", "data", "outcomes", "horizons", "settings")  # of a study or risk model


def inspect_path(
    path: PathLike, plot: PathLike | bool, read_keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Summarize a raw file, or a directory that has a manifest.

    Args:
        path: The file or directory.
        plot: For a raw file, the path of a figure of its signals; True for a default path.
        read_keywords: The `ReadOptions` of a raw file.

    Returns:
        The result of `wfm_jax.inspect`.

    Raises:
        InputError: If `plot` is set for a directory with a manifest, or `path` has no manifest
            and does not identify exactly one readable file.
    """
    directory = to_path(path)
    kind = next((kind for kind in _MANIFEST_KINDS if has_manifest(directory, kind)), None)
    if kind is None:
        return _inspect_raw_file(path, plot, read_keywords)
    if plot:
        raise InputError(f"--plot requires a raw file, but {directory} has a {kind}.json manifest.")
    return _inspect_directory(directory, kind)


def _inspect_directory(directory: Path, kind: str) -> dict[str, Any]:
    match kind:
        case "dataset" | "mixture":
            from wfm_jax.data.mixture import open_segment_source

            return open_segment_source(directory).get_summary()
        case "run" | "folds":
            from wfm_jax.training.run import open_runs

            summaries = [run.get_summary() for run in open_runs(directory)]
            return summaries[0] if kind == "run" else {"kind": kind, "runs": summaries}
        case "export":
            from wfm_jax.inference.export_manifest import read_export_manifest

            return {"kind": kind, "training": read_export_manifest(directory).to_json()["training"]}
        case _:
            manifest = read_manifest(directory, kind)
            return {"kind": kind} | {key: manifest[key] for key in manifest if key in _SUMMARY_KEYS}


def _inspect_raw_file(
    path: PathLike, plot: PathLike | bool, read_keywords: Mapping[str, Any]
) -> dict[str, Any]:
    from wfm_jax.readers.options import ReadOptions
    from wfm_jax.readers.registry import detect_format, find_files, read_recordings
    from wfm_jax.signals.summary import compute_envelopes, summarize_recordings

    files = find_files([path], any_format=bool(read_keywords.get("reader")))
    options = ReadOptions.from_keywords(**read_keywords)
    if len(files) != 1:
        files = [file for file in files if detect_format(file)]
    if len(files) != 1:
        raise InputError(
            f"{path} is neither a dataset nor a run, and contains {len(files)} files: "
            f"{format_list(file.name for file in files)}. Pass one of them."
        )
    (file,) = files
    result = {"kind": "file", **summarize_recordings(read_recordings(file, options), options)}
    if not result["channels"]:
        raise InputError(f"{file} has no sample of any channel. Check --channels and --where.")
    if plot:
        from wfm_jax.reports.plots.figures import save_figure
        from wfm_jax.reports.plots.signals import make_signal_figure

        plot_path = to_path(f"{file.name}.png" if plot is True else plot)
        envelopes = compute_envelopes(read_recordings(file, options), options)
        save_figure(make_signal_figure(envelopes), plot_path)
        result["plot"] = str(plot_path)
    return result
