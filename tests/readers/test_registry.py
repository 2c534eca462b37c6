"""Format detection."""

from wfm_jax.readers.consumer import apple_health, fitbit
from wfm_jax.readers.devices import empatica


def test_files_that_only_resemble_exports_are_not_detected(tmp_path):
    files = {
        "HR.csv": "1644226061,70\n1644226062,71\n",
        "ACC.csv": "x,y,z\n1,2,3\n",
        "steps.json": '[{"time": 1, "steps": 2}]',
        "export_cda.xml": '<?xml version="1.0"?><ClinicalDocument/>',
        "broken.zip": "PK",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for path in (tmp_path, tmp_path / "absent.zip", *tmp_path.iterdir()):
        assert not any(reader.can_read(path) for reader in (apple_health, empatica, fitbit))
