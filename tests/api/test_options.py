"""The option table and the config, against everything that must agree with them."""

import json
import runpy
from pathlib import Path

import pytest
from google.protobuf.descriptor import FieldDescriptor

from quadtone.api.mesh import Mesh
from quadtone.api.options import OPTIONS, Kind
from quadtone.protos.v1.api_pb2 import GenerateRequest

ROOT = Path(__file__).parents[2]
KINDS = {
    FieldDescriptor.TYPE_STRING: {Kind.TEXT, Kind.NAME, Kind.ADAPTER},
    FieldDescriptor.TYPE_INT32: {Kind.INTEGER},
    FieldDescriptor.TYPE_INT64: {Kind.INTEGER},
    FieldDescriptor.TYPE_DOUBLE: {Kind.NUMBER},
    FieldDescriptor.TYPE_BOOL: {Kind.SWITCH},
    FieldDescriptor.TYPE_BYTES: {Kind.PICTURE, Kind.VIDEO, Kind.SOUND},
}


def test_the_request_message_has_the_tables_fields():
    fields = GenerateRequest.DESCRIPTOR.fields_by_name
    assert set(fields) == set(OPTIONS)
    for name, option in OPTIONS.items():
        assert option.kind in KINDS[fields[name].type], name
        assert option.repeated == fields[name].is_repeated != fields[name].has_presence, name


def test_the_charts_schema_has_the_configs_keys():
    script = runpy.run_path(str(ROOT / "deploy/schema.py"))
    assert json.loads(script["SCHEMA"].read_text()) == script["current"](), "run `make generated`"


def test_a_mesh_numbers_its_ranks_with_tp_innermost():
    mesh = Mesh(tp=2, sp=3, cfg=2)
    assert (mesh.size, str(mesh), str(Mesh())) == (12, "TP 2 × SP 3 × CFG 2", "TP 1")
    assert mesh.groups("tp")[:2] == [[0, 1], [2, 3]]
    assert mesh.groups("sp") == [[0, 2, 4], [1, 3, 5], [6, 8, 10], [7, 9, 11]]
    assert mesh.groups("cfg")[:2] == [[0, 6], [1, 7]]
    assert [mesh.index(9, axis) for axis in ("tp", "sp", "cfg")] == [1, 1, 1]
    with pytest.raises(ValueError, match="guidance has two branches"):
        Mesh(cfg=3)
