"""The web page and the HTML reports, in Chromium."""

import hashlib
import json
import re
import shutil
import subprocess

import numpy as np
import onnx
import onnx.parser
import pytest
from playwright.sync_api import expect, sync_playwright
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM

from support.command_line import distance, loaded, output, saved
from support.harness import BINARY, serve
from support.hub_stand_in import TOKEN, serve_hub
from support.trained_adapters import trained

HOSTILE = "</script><!--<img src=x onerror=window.injected=1>'\"&"

expect.set_options(timeout=30_000)


@pytest.fixture
def browser():
    """Fails the test on any script error, blocked resource, or request to another host."""
    problems = []
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        context = chromium.new_context()
        local = ("http://127.0.0.1:", "file:", "data:")
        context.on("weberror", lambda error: problems.append(error.error))
        context.on("request", lambda sent: sent.url.startswith(local) or problems.append(sent.url))
        context.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
        yield context
        chromium.close()
    assert problems == []


def assert_stays_text(page):
    assert page.locator("img").count() == 0
    assert page.evaluate("window.injected") is None


def quantize(page, scheme):
    page.get_by_label("Scheme").select_option(scheme)
    expect(page.locator("#plan")).to_contain_text("Planned size")
    planned = page.locator("#plan p").first.inner_text().split("→ ")[1].split(",")[0]
    page.get_by_role("button", name="Quantize").click()
    name = page.get_by_label("Name").input_value()
    row = page.locator("#jobs .row", has_text=f"{scheme}: ").filter(has_text=name)
    expect(row).to_contain_text(f"→ {planned}")
    return row


def test_a_model_goes_through_the_page_with_a_key_and_names_stay_text(browser, keyed, tmp_path):
    (server, key), path = keyed, tmp_path / "model.safetensors"
    draws = np.random.default_rng(0).standard_normal((4200, 2048), dtype=np.float32)
    save_file({HOSTILE: draws[:8], "large.weight": draws}, path)
    page = browser.new_page()
    page.goto(server.url)
    for attempt, shown in (("wrong", "#trouble"), (key, "#new-job")):
        page.get_by_label("API key").fill(attempt)
        page.get_by_role("button", name="Use this key").click()
        expect(page.locator(shown)).to_be_visible()
    expect(page.locator("#workers")).to_contain_text("CPU")

    page.locator("#files").set_input_files(path)
    page.get_by_label("Name").fill(HOSTILE)
    row = quantize(page, "int4")
    expect(row.locator("label")).to_have_text(HOSTILE)
    with page.expect_download() as download:
        row.get_by_role("link", name="Download").click()
    job = server.call("/jobs", "-H", f"Authorization: Bearer {key}")["items"][0]
    assert (
        hashlib.sha256(download.value.path().read_bytes()).hexdigest() == job["files"][0]["sha256"]
    )

    with browser.expect_page() as opened:
        row.get_by_role("link", name="Report").click()
    report = opened.value
    expect(report.locator("h1")).to_have_text(HOSTILE)
    expect(report.locator("#range")).to_have_text("1 to 2 of 2")
    expect(report.get_by_role("cell", name=HOSTILE, exact=True)).to_be_visible()
    expect(report.locator("main")).to_contain_text("Weight error is not model quality")
    assert_stays_text(report)

    page.bring_to_front()
    expect(quantize(page, "ternary")).to_contain_text("damaged")
    for tick in page.locator("#jobs input").all():
        tick.check()
    assert_stays_text(page)
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".tag")).to_have_text(["int4", "ternary"])
    assert_stays_text(page)


def test_a_dropped_folder_is_planned_and_a_broken_file_is_explained(browser, server, small_model):
    page = browser.new_page()
    page.goto(server.url)
    expect(page.locator("#drop")).to_be_visible()
    (small_model / "pytorch_model.bin").write_bytes(b"another copy")
    devtools, data = browser.new_cdp_session(page), {"items": [], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        event = {"type": kind, "x": 400, "y": 150, "data": data | {"files": [str(small_model)]}}
        devtools.send("Input.dispatchDragEvent", event)
    expect(page.locator("#chosen-detail")).to_contain_text("2 files")
    expect(page.get_by_label("Name")).to_have_value(small_model.name)
    row = quantize(page, "mxfp8")
    page.on("dialog", lambda dialog: dialog.accept())
    row.get_by_role("button", name="Delete").click()
    expect(row).to_have_count(0)

    page.locator("#files").set_input_files(small_model / "read me.txt")
    expect(page.locator("#plan .bad")).to_contain_text("read me.txt")
    expect(page.get_by_role("button", name="Quantize")).to_be_disabled()


def test_a_graph_with_its_data_and_samples_is_gated_on_its_outputs(browser, server, tmp_path):
    draws, folder = np.random.default_rng(0), tmp_path / "policy"
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 17]>'
        "policy (float[n, 128] x) => (float[n, 64] actions) { actions = MatMul(x, w) }"
    )
    weights = draws.standard_normal((128, 64), dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    folder.mkdir()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    np.savez(tmp_path / "inputs.npz", x=draws.standard_normal((256, 128)))
    page = browser.new_page()
    page.goto(server.url)
    expect(page.get_by_label("Scheme")).not_to_have_value("")
    page.locator("#files").set_input_files(list(folder.iterdir()))
    expect(page.get_by_label("ONNX Runtime")).to_be_checked()
    page.get_by_label("Output error").fill("0.05")
    expect(page.locator("#plan .bad")).to_contain_text("needs `samples`")
    page.locator("#samples").set_input_files(tmp_path / "inputs.npz")
    expect(page.locator("#plan")).to_contain_text("Loads in onnxruntime")
    page.get_by_role("button", name="Quantize").click()
    row = page.locator("#jobs .row", has_text="output error")
    with browser.expect_page() as opened:
        row.get_by_role("link", name="Report").click()
    expect(opened.value.locator("#verdict")).to_contain_text("max_output_error")
    expect(opened.value.locator("#outputs")).to_contain_text("actions")

    page.bring_to_front()
    save_file({"w": weights}, folder / "model.safetensors")
    page.locator("#folder").set_input_files(folder)
    expect(page.locator("#chosen-detail")).to_contain_text("left out: policy/model.safetensors")
    expect(page.locator("#plan")).to_contain_text("Loads in onnxruntime")
    page.get_by_label("PyTorch").check()
    expect(page.locator("#plan")).to_contain_text("pytorch")


def test_a_runtime_an_adapter_a_target_and_a_destination_make_a_batch(browser, tmp_path):
    name = "model.layers.0.self_attn.o_proj"
    rows, cols = saved(tmp_path / "model").get_submodule(name).weight.shape
    factors = {
        f"base_model.model.{name}.lora_{half}.weight": np.full(shape, 0.01, "float32")
        for half, shape in {"A": (1, cols), "B": (rows, 1)}.items()
    }
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    with serve("--destination-root", str(tmp_path)) as server:
        page = browser.new_page()
        page.goto(server.url)
        page.get_by_label("llama.cpp").check()
        expect(page.get_by_label("Scheme")).to_have_value("q4_k_m")
        page.get_by_label("vLLM").check()
        assert "q4_k_m" not in page.locator("#scheme option").all_inner_texts()
        page.locator("#folder").set_input_files(tmp_path / "model")
        page.locator("#adapter").set_input_files(list(tmp_path.glob("adapter_*")))
        for scheme in ("int4", "nvfp4"):
            page.get_by_label("Also make").select_option(scheme)
        page.get_by_role("button", name="Remove int4").click()
        page.get_by_label("Target").select_option("a quality")
        page.get_by_label("Publish to").fill(f"{tmp_path}/{HOSTILE}")
        expect(page.locator("#plan .plain")).to_contain_text(["int8: Planned", "nvfp4: Planned"])
        page.get_by_role("button", name="Quantize").click()
        rows = page.locator("#jobs .row")
        expect(rows).to_have_count(2)
        # The calibrations may outlast the time for which the page is watched.
        job = server.call("/jobs")["items"][0]
        assert server.call(f"/batches/{job['batch_id']}?wait=600")["passed"]
        expect(rows).to_contain_text(
            [f"Published to {tmp_path}/{HOSTILE}/{s}" for s in ("nvfp4", "int8")]
        )
        expect(rows.first).to_contain_text(re.compile("a mix: .*, KL "))
        assert_stays_text(page)
        with page.expect_popup() as opened:
            rows.first.get_by_role("link", name="Comparison").click()
        expect(opened.value.locator("body")).to_contain_text("model (int8)")
    assert (job["name"], job["options"]["smallest"]) == ("model (nvfp4)", True)
    assert job["adapter_id"]
    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_source_and_an_adapter_at_another_become_a_published_result(browser, tmp_path):
    with serve_hub() as hub:
        tuned = trained(saved(tmp_path / "base"))
        tuned.peft_config["default"].base_model_name_or_path = "org/base"
        # By default PEFT would ask the Hub about that base.
        tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
        for name in ("base", "adapter"):
            files = {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
            hub.add_commit(f"org/{name}", files)
        flags = ["--hf-endpoint", hub.url, "--hf-redirect-domain", "127.0.0.1", "--hf-token", TOKEN]
        with serve(*flags, "--destination-root", str(tmp_path)) as server:
            page = browser.new_page()
            page.goto(server.url)
            page.get_by_label("transformers").check()
            page.get_by_label("Effort").select_option("fast")
            expect(page.locator("#about")).to_contain_text("Rounds each weight to the nearest")
            page.get_by_label("Or fetch the model from").fill("org/absent")
            expect(page.locator("#plan .bad")).to_contain_text("org/absent")
            page.get_by_label("Or fetch the model from").fill("org/base")
            page.get_by_label("Merge an adapter from").fill("https://huggingface.co/org/adapter")
            page.get_by_label("Publish to").fill(str(tmp_path / "published"))
            expect(page.locator("#plan")).to_contain_text("an adapter of `org/base` is merged")
            page.get_by_role("button", name="Quantize").click()
            row = page.locator("#jobs .row")
            expect(row).to_contain_text(f"Published to {tmp_path}/published")
            expect(row).to_contain_text(re.compile(r"Submitted .*\d, took \d+ s|M, took \d+ s"))
            expect(row.locator("label")).to_have_text("base")
    result = loaded(AutoModelForCausalLM, tmp_path / "published")
    assert distance(output(result), output(tuned)) < 0.08


def test_a_saved_report_of_50000_tensors_draws_one_page_and_sorts(browser, tmp_path):
    draws = np.random.default_rng(0).standard_normal((50_000, 2, 64), dtype=np.float32)
    tensors = {f"layers.{n // 10}.part{n % 10}.weight": draws[n] for n in range(len(draws))}
    save_file(tensors, tmp_path / "model.safetensors")
    command = [BINARY, "quantize", "model.safetensors", "-o", "out", "--report", "report.html"]
    done = subprocess.run(
        [*command, "--json", "--max-bytes", "1"], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 3
    by_error = sorted(json.loads(done.stdout)["tensors"], key=lambda tensor: tensor["sqnr_db"])

    page = browser.new_page()
    page.set_viewport_size({"width": 360, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    first = page.locator("tbody td").first
    expect(page.locator("#verdict")).to_contain_text("Failed")
    expect(first).to_have_text(by_error[0]["name"])
    page.get_by_role("button", name="Error").click()
    expect(first).to_have_text(by_error[-1]["name"])
    page.get_by_role("button", name="Next").click()
    expect(page.locator("#range")).to_have_text("101 to 200 of 50000")
    assert page.evaluate("document.querySelectorAll('*').length") < 2000
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_label("Filter").fill("LAYERS.4999.")
    expect(page.locator("tbody tr")).to_have_count(10)
