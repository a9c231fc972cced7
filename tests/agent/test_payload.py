"""The server ignores keys that it does not know, so only a test can notice a misspelt one."""

import json
import sys
from typing import is_typeddict

import msgspec
import pytest
from msgspec import inspect

from rankpulse.report import payload, schema
from tests.support.processes import RANKPULSE, ROOT, free_port, wait_for
from tests.support.proxy import recording

PARTS = [name for name, value in vars(payload).items() if is_typeddict(value)]
BATCH = inspect.type_info(schema.Batch)


def unknown_keys(value, kind, path=""):
    """Return the path of each key in decoded JSON that the schema's type has no field for."""
    if isinstance(kind, inspect.Metadata):
        return unknown_keys(value, kind.type, path)
    if isinstance(kind, inspect.UnionType):
        return set().union(*(unknown_keys(value, each, path) for each in kind.types))
    if isinstance(kind, inspect.StructType) and isinstance(value, dict):
        fields = {field.encode_name: field.type for field in kind.fields}
        inner = [unknown_keys(value[k], fields[k], f"{path}.{k}") for k in value if k in fields]
        return {f"{path}.{key}" for key in value if key not in fields}.union(*inner)
    if isinstance(kind, inspect.StructType) and isinstance(value, list):
        return set().union(*map(unknown_keys, value, [field.type for field in kind.fields]))
    if isinstance(kind, inspect.TupleType) and isinstance(value, list):
        return set().union(*map(unknown_keys, value, kind.item_types))
    if isinstance(kind, inspect.CollectionType) and isinstance(value, list):
        return set().union(*(unknown_keys(each, kind.item_type, path) for each in value))
    if isinstance(kind, inspect.DictType) and isinstance(value, dict):
        return set().union(*(unknown_keys(each, kind.value_type, path) for each in value.values()))
    return set()


@pytest.mark.parametrize("name", PARTS)
def test_every_key_that_the_agent_may_send_is_a_field(name):
    fields = {field.encode_name for field in msgspec.structs.fields(getattr(schema, name))}

    assert set(getattr(payload, name).__annotations__) <= fields


def test_a_misspelt_key_is_found_at_any_depth():
    batch = {"reports": [{"state": {"groups": [{"pending": {"opp": 1}}], "stil": 1}}]}

    assert unknown_keys(batch, BATCH) == {
        ".reports.state.stil",
        ".reports.state.groups.pending.opp",
    }


@pytest.fixture
def proxy(server):
    with recording(server) as started:
        yield started


def test_a_real_job_sends_no_unknown_key(processes, server, proxy):
    url, batches = proxy.url, proxy.bodies
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}"]
    script = [ROOT / "examples/train.py", "--fault=stall", "--culprit=1"]
    job = processes.start(
        [*RANKPULSE, "run", f"--server={url}", "--", *torchrun, "--nproc-per-node=2", *script]
    )
    server.wait_for_incident(kind="stall", culprits=[1])
    job.terminate()
    wait_for(lambda: server.job()["state"] != "running", "its end")

    sent = json.dumps(batches)
    assert all(f'"{key}"' in sent for key in ("positions", "frames", "records", "exit", "members"))
    assert set().union(*(unknown_keys(batch, BATCH) for batch in batches)) == set()
