"""The commands `classify`, `retrieve` and `caption`."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import wfm_jax
from tests.helpers import TINY_SETTINGS, make_minute_table, run_cli
from wfm_jax import InputError
from wfm_jax.cli.main import main
from wfm_jax.core.paths import to_path
from wfm_jax.data.dataset import Dataset
from wfm_jax.inference.language_model import load_language_model
from wfm_jax.text.vocabulary import TokenizedText

PROMPT_FILE = Path(__file__).parents[3] / "experiments/language/prompts.txt"


class LanguagePaths(NamedTuple):
    run: Path
    data: Path
    export: Path


@pytest.fixture(scope="module")
def language_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("language")
    paths = LanguagePaths(directory / "run", directory / "data", directory / "export")
    wfm_jax.simulate("sensorlm", 30, paths.data, days=3)
    wfm_jax.pretrain("sensorlm", paths.data, paths.run, set=TINY_SETTINGS)
    wfm_jax.export(paths.run, paths.export)
    return paths


def test_run_without_text_raises(trained_run, simulated_dataset):
    with pytest.raises(InputError, match="not trained with text"):
        wfm_jax.caption(trained_run, simulated_dataset)


@pytest.mark.long
def test_classify(language_paths, tmp_path, capsys):
    run, data, export = language_paths
    prompts = ["--prompt=Yoga=some yoga, zzz", "--prompt=Yoga=yoga", "--prompt=running"]
    result = run_cli(capsys, "classify", run, data, *prompts, "--out", tmp_path / "run.csv")
    table = pd.read_csv(tmp_path / "run.csv")
    is_unseen = ~table["seen"]
    assert result["unknown_words"] == ["zzz"]
    assert result["simulated"]
    assert result["segments"] == is_unseen.sum() < len(table)
    segment_events = Dataset(data).get_events(np.flatnonzero(is_unseen))
    has_yoga = [any(event.label == "yoga" for event in events) for events in segment_events]
    expected_auroc = roc_auc_score(has_yoga, table["score_Yoga"][is_unseen])
    assert result["rows"][0]["value"] == pytest.approx(expected_auroc)

    texts_by_label = {"Yoga": ["some yoga,", "yoga."], "running": []}
    export_result = wfm_jax.classify(export, data, texts_by_label, out=tmp_path / "export.parquet")
    export_table = pd.read_parquet(tmp_path / "export.parquet")
    assert "export does not record" in export_result["warnings"][0]
    assert export_table["seen"].isna().all()
    np.testing.assert_allclose(export_table["score_Yoga"], table["score_Yoga"], atol=1e-5)
    assert wfm_jax.classify(run, data, "yoga", people="validation")["includes_seen"]
    with pytest.raises(InputError, match="knows no word of 'zzz 12'"):
        wfm_jax.classify(run, data, "a=zzz 12")
    with pytest.raises(InputError, match="already exists"):
        wfm_jax.classify(run, data, "yoga", out=tmp_path / "run.csv")


@pytest.mark.slow
def test_retrieve(language_paths, tmp_path, capsys):
    run, data, _ = language_paths
    search = ["retrieve", run, data, "--text", "=yoga", "--text", "mean steps was 3"]
    run_cli(capsys, *search, "--per", "segment", "--out", tmp_path / "all.csv")
    all_pairs = pd.read_csv(tmp_path / "all.csv")
    expected = all_pairs[all_pairs["text"] == "'=yoga"].nlargest(2, "score")
    matches = run_cli(capsys, *search, "--top", 2)["matches"][:2]
    scores = [match["score"] for match in matches]
    assert scores == pytest.approx(expected["score"].tolist(), abs=1e-6)
    assert [match["subject"] for match in matches] == expected["subject"].tolist()

    result = run_cli(capsys, "retrieve", run, data)
    assert len(result["rows"]) == 6
    assert result["rows"][0]["chance"] == 1 / result["segments"]
    assert main(["retrieve", str(run), str(data)]) == 0
    assert "recall_at" in capsys.readouterr().out


@pytest.mark.slow
def test_text_embedding_matches_training_and_is_independent_of_its_batch(language_paths):
    model, _ = load_language_model(to_path(language_paths.run), "matching")
    text = "yoga from 07:10 to 08:00. mean hrv was 41.5 ms. " * 9
    tokenized = model.tokenizer.encode([text], 256)
    pack = TokenizedText(*(field[None] for field in tokenized))
    token_outputs = model.objective.apply(model._variables, pack, method="encode_text")
    total = np.asarray(token_outputs)[0][tokenized.sentence_index >= 0].sum(0)
    embedding = model.embed_texts(["hrv " * 3000, text, "yoga"])[1]
    np.testing.assert_allclose(embedding, total / np.linalg.norm(total), atol=1e-5)


@pytest.mark.slow
def test_caption(language_paths, tmp_path, capsys):
    run, data, export = language_paths
    result = run_cli(capsys, "caption", run, data, "--begin", "mean hrv was 40 ms.")
    assert {row["caption"] for row in result["captions"]} == {"mean hrv was 40 ms."}
    assert result["unparsed"] == 0
    assert result["rows"][0]["value"] >= result["rows"][0]["constant"]

    make_minute_table().to_csv(tmp_path / "raw.csv", index=False)
    tables = []
    for model_path in (run, export):
        output_path = tmp_path / f"{model_path.name}.parquet"
        run_cli(capsys, "caption", model_path, tmp_path / "raw.csv", "--out", output_path)
        tables.append(pd.read_parquet(output_path))
    run_table, export_table = tables
    assert run_table["subject"].tolist() == ["007", "007", "008", "008"]
    assert not run_table["seen"].any()
    assert run_table["caption"].tolist() == export_table["caption"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "command"), [("clip", "caption"), ("siglip", "caption"), ("caption", "retrieve")]
)
def test_task_without_a_training_loss_raises(language_paths, tmp_path, kind, command):
    manifest = json.loads((language_paths.export / "export.json").read_text())
    manifest["config"]["objectives"]["language"]["kind"] = kind
    (tmp_path / "export.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=f"kind={kind}, so it cannot"):
        getattr(wfm_jax, command)(tmp_path, language_paths.data)


@pytest.mark.slow
def test_short_run_learns_retrieval_and_zero_shot_classification(tmp_path):
    run = tmp_path / "run"
    data = tmp_path / "data"
    wfm_jax.simulate("sensorlm", 1000, data, days=4)
    wfm_jax.pretrain("sensorlm", data, run, set={"train.steps": 400})
    recalls = [row["value"] for row in wfm_jax.retrieve(run, data)["rows"] if row["recall_at"] == 1]
    auroc_rows = wfm_jax.classify(run, data, prompt_file=PROMPT_FILE)["rows"][:7]
    aurocs = {row["label"]: row["value"] for row in auroc_rows}
    assert min(recalls) > 0.15, recalls
    assert aurocs["(mean)"] > 0.7, aurocs
