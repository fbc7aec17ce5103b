"""schemathesis on every route, with ids that exist as well as ones that it makes up."""

import json
import subprocess

from support.harness import file_fields

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "ignored_auth",
    "unsupported_method",
]


def test_no_answer_is_a_5xx_or_departs_from_the_document(keyed, small_model, tmp_path):
    server, key = keyed
    header = f"Authorization: Bearer {key}"

    def create(route, *arguments):
        return server.call(route, "-H", header, *arguments)["id"]

    job = create("/jobs?wait=60", *file_fields(small_model))
    checkpoint = create("/checkpoints", *file_fields(small_model))
    comparison = create("/comparisons?wait=60", "-d", json.dumps({"rows": [{"job_id": job}]}))
    request = json.dumps({"checkpoint_id": checkpoint, "jobs": [{}, {"scheme": "int4"}]})
    known = {
        "^/batches/": {"id": create("/batches?wait=60", "-d", request)},
        "^/jobs/": {"id": job, "path": "model.safetensors"},
        "^/checkpoints/": {"id": checkpoint, "path": "model.safetensors"},
        "^/comparisons/": {"id": comparison},
    }
    settings = "".join(
        f'[[operations]]\ninclude-path-regex = "{paths}"\ninclude-method = "GET"\n'
        + "".join(f'parameters."path.{name}" = "{value}"\n' for name, value in values.items())
        for paths, values in known.items()
    )

    def run(*flags, config=""):
        (tmp_path / "schemathesis.toml").write_text(config)
        command = ["schemathesis", "run", f"{server.url}/openapi.json", "-H", header, "--seed", "1"]
        command += ["--checks", ",".join(CHECKS), "--max-examples", "30", "--request-timeout", "60"]
        subprocess.run([*command, *flags], cwd=tmp_path, check=True)

    run("--include-method", "GET", "--phases", "coverage,fuzzing", config=settings)
    run()
