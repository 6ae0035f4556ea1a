"""The cluster examples, as far as they can be checked without a cluster. scripts/slurm_drill runs the Slurm one."""

import os
import shlex
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml

from raytrain_neuro.cli.main import build_parser

EXAMPLES = Path(__file__).parents[1] / "examples"
RAY_JOB = yaml.safe_load((EXAMPLES / "kuberay.yaml").read_text())
CRD = os.environ.get("RAYTRAIN_NEURO_KUBERAY_CRD")


def test_the_slurm_script_is_valid_bash():
    subprocess.run(["bash", "-n", EXAMPLES / "slurm.sh"], check=True)


def test_the_ray_jobs_entrypoint_parses_and_resumes_from_a_bucket():
    program, *arguments = shlex.split(RAY_JOB["spec"]["entrypoint"])
    options = build_parser().parse_args(arguments)
    assert (program, options.command, options.device, options.resume) == ("raytrain-neuro", "tune", "gpu", True)
    assert all(path.startswith("s3://") for path in [*options.data, options.out])


def refuse_unknown_fields(schema):
    """Kubernetes knows only the fields that a CRD lists, while JSON Schema allows any others."""
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    for part in [*schema.get("properties", {}).values(), schema.get("items"), schema.get("additionalProperties")]:
        if isinstance(part, dict):
            refuse_unknown_fields(part)


@pytest.mark.skipif(not CRD, reason="RAYTRAIN_NEURO_KUBERAY_CRD doesn't name KubeRay's ray.io_rayjobs.yaml")
def test_the_ray_job_fits_kuberays_schema():
    crd = yaml.safe_load(Path(CRD).read_text())["spec"]
    assert RAY_JOB["kind"] == crd["names"]["kind"]
    versions = {f"{crd['group']}/{version['name']}": version for version in crd["versions"]}
    schema = versions[RAY_JOB["apiVersion"]]["schema"]["openAPIV3Schema"]
    refuse_unknown_fields(schema)
    jsonschema.Draft4Validator(schema).validate(RAY_JOB)
