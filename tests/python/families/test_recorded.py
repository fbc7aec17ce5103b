"""Plans and output bytes change only on purpose. `support/recorded.py` says how to record them."""

import json

import pytest

from support.recorded import RECORD, outcomes

RECORDED = json.loads(RECORD.read_text())


@pytest.mark.parametrize("name", RECORDED)
def test_plans_and_files_are_as_recorded(server, name):
    assert outcomes(server, name) == RECORDED[name]
