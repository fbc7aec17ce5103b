"""The Kubernetes manifests, as kubectl renders them, against Kubernetes's own schemas."""

import subprocess

import pytest
import yaml
from kubernetes_validate import validate

from support.harness import ROOT


@pytest.fixture(scope="module")
def resources():
    rendered = subprocess.check_output(["kubectl", "kustomize", ROOT / "deploy/kubernetes"])
    return list(yaml.safe_load_all(rendered))


@pytest.mark.parametrize("version", ["1.33", "1.36"])
def test_the_manifests_are_valid(resources, version):
    built_in = [resource for resource in resources if resource["kind"] != "ScaledObject"]
    assert len(built_in) == 6
    for resource in built_in:
        validate(resource, version, strict=True)


def test_every_consumer_of_the_queue_can_wake_a_worker(resources):
    scalers = [resource["spec"] for resource in resources if resource["kind"] == "ScaledObject"]
    deployments = {item["metadata"]["name"] for item in resources if item["kind"] == "Deployment"}
    assert all(
        s["scaleTargetRef"]["name"] in deployments and s["minReplicaCount"] == 0 for s in scalers
    )
    triggers = [trigger["metadata"] for scaler in scalers for trigger in scaler["triggers"]]
    schemas = yaml.safe_load((ROOT / "openapi/openapi.json").read_text())["components"]["schemas"]
    assert sorted((trigger["stream"], trigger["consumer"]) for trigger in triggers) == sorted(
        ("quantd", f"{device}-{priority}")
        for device in schemas["DeviceClass"]["enum"]
        for priority in schemas["Priority"]["enum"]
    )


def test_each_scaler_adds_up_its_triggers_and_has_a_fallback(resources):
    scalers = [resource["spec"] for resource in resources if resource["kind"] == "ScaledObject"]
    assert len(scalers) == 2
    for scaler in scalers:
        modifiers = scaler["advanced"]["scalingModifiers"]
        assert modifiers["formula"].split(" + ") == [each["name"] for each in scaler["triggers"]]
        assert (modifiers["target"], scaler["fallback"]["replicas"]) == ("1", 1)
