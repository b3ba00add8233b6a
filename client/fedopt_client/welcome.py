"""Reads what a server offers, and makes the site's first reply."""

from __future__ import annotations

import json
import re
from typing import cast, get_args

from fedopt.core.messages import Tensors
from fedopt.core.validation import validate
from fedopt.data.description import Description
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.codec import ProtocolError
from fedopt.transport.contents import read_object
from fedopt.transport.participant import ClientData
from fedopt.transport.policy import StudyKind
from fedopt.transport.queries import Query


def study_kind(welcome: pb.Welcome) -> StudyKind:
    if not re.fullmatch(r"[0-9A-Za-z]{1,64}", welcome.run):  # it becomes part of a file's name
        raise ProtocolError(f"a study has the id {welcome.run!r:.80}")
    if welcome.kind not in get_args(StudyKind):
        raise ProtocolError(f"a study is of the unknown kind {welcome.kind!r:.80}")
    return cast(StudyKind, welcome.kind)


def read_query(welcome: pb.Welcome, tensors: Tensors) -> Query:
    kind = study_kind(welcome)
    assert kind != "train"
    try:
        return Query(kind, read_object(welcome.request), tensors)
    except ValueError as error:
        raise ProtocolError(f"the request is malformed: {error}") from None


def read_plan(plan: pb.Plan) -> Description:
    try:
        return validate(Description, read_object(plan.description))
    except ValueError as error:
        raise ProtocolError(f"the description of the data is malformed: {error}") from None


def summary_message(data: ClientData, welcome: pb.Welcome) -> pb.Summary:
    summary = data.summary() if welcome.wants_summary else {}
    count = data.count() if welcome.wants_count else 0
    return pb.Summary(json=json.dumps(summary), examples=count)
