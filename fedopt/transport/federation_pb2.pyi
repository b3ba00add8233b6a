from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Up(_message.Message):
    __slots__ = ("hello", "summary", "ready", "offer", "result", "idle", "refusal", "answer", "tensors", "data")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    IDLE_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    summary: Summary
    ready: Ready
    offer: Offer
    result: Result
    idle: Idle
    refusal: Refusal
    answer: Answer
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    data: bytes
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., summary: _Optional[_Union[Summary, _Mapping]] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., idle: _Optional[_Union[Idle, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., answer: _Optional[_Union[Answer, _Mapping]] = ..., tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Down(_message.Message):
    __slots__ = ("welcome", "plan", "frozen", "task", "turn", "withdraw", "finish", "notice", "exclusion", "tensors", "data")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    WITHDRAW_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    EXCLUSION_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    plan: Plan
    frozen: Frozen
    task: Task
    turn: Turn
    withdraw: Withdraw
    finish: Finish
    notice: Notice
    exclusion: Exclusion
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    data: bytes
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., plan: _Optional[_Union[Plan, _Mapping]] = ..., frozen: _Optional[_Union[Frozen, _Mapping]] = ..., task: _Optional[_Union[Task, _Mapping]] = ..., turn: _Optional[_Union[Turn, _Mapping]] = ..., withdraw: _Optional[_Union[Withdraw, _Mapping]] = ..., finish: _Optional[_Union[Finish, _Mapping]] = ..., notice: _Optional[_Union[Notice, _Mapping]] = ..., exclusion: _Optional[_Union[Exclusion, _Mapping]] = ..., tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("name", "dtype", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "name", "partition", "wants_model", "stays", "dry_run", "saved")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    WANTS_MODEL_FIELD_NUMBER: _ClassVar[int]
    STAYS_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    name: str
    partition: int
    wants_model: bool
    stays: bool
    dry_run: bool
    saved: str
    def __init__(self, protocol: _Optional[int] = ..., name: _Optional[str] = ..., partition: _Optional[int] = ..., wants_model: bool = ..., stays: bool = ..., dry_run: bool = ..., saved: _Optional[str] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("run", "settings", "wants_summary", "kind", "request", "wants_count")
    RUN_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    WANTS_SUMMARY_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    WANTS_COUNT_FIELD_NUMBER: _ClassVar[int]
    run: str
    settings: str
    wants_summary: bool
    kind: str
    request: str
    wants_count: bool
    def __init__(self, run: _Optional[str] = ..., settings: _Optional[str] = ..., wants_summary: bool = ..., kind: _Optional[str] = ..., request: _Optional[str] = ..., wants_count: bool = ...) -> None: ...

class Summary(_message.Message):
    __slots__ = ("json", "examples")
    JSON_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    json: str
    examples: int
    def __init__(self, json: _Optional[str] = ..., examples: _Optional[int] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("json",)
    JSON_FIELD_NUMBER: _ClassVar[int]
    json: str
    def __init__(self, json: _Optional[str] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("reason", "final")
    REASON_FIELD_NUMBER: _ClassVar[int]
    FINAL_FIELD_NUMBER: _ClassVar[int]
    reason: str
    final: bool
    def __init__(self, reason: _Optional[str] = ..., final: bool = ...) -> None: ...

class Exclusion(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: str
    def __init__(self, text: _Optional[str] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("description", "number")
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    description: str
    number: int
    def __init__(self, description: _Optional[str] = ..., number: _Optional[int] = ...) -> None: ...

class Ready(_message.Message):
    __slots__ = ("signature", "frozen_digest", "has_test", "holding")
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    FROZEN_DIGEST_FIELD_NUMBER: _ClassVar[int]
    HAS_TEST_FIELD_NUMBER: _ClassVar[int]
    HOLDING_FIELD_NUMBER: _ClassVar[int]
    signature: str
    frozen_digest: bytes
    has_test: bool
    holding: int
    def __init__(self, signature: _Optional[str] = ..., frozen_digest: _Optional[bytes] = ..., has_test: bool = ..., holding: _Optional[int] = ...) -> None: ...

class Frozen(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Task(_message.Message):
    __slots__ = ("ticket", "round", "kind", "resumed", "wait_for_turn", "accepted", "keep")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    RESUMED_FIELD_NUMBER: _ClassVar[int]
    WAIT_FOR_TURN_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    round: int
    kind: str
    resumed: bool
    wait_for_turn: bool
    accepted: int
    keep: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ticket: _Optional[int] = ..., round: _Optional[int] = ..., kind: _Optional[str] = ..., resumed: bool = ..., wait_for_turn: bool = ..., accepted: _Optional[int] = ..., keep: _Optional[_Iterable[int]] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Turn(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Result(_message.Message):
    __slots__ = ("ticket", "failure")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    failure: str
    def __init__(self, ticket: _Optional[int] = ..., failure: _Optional[str] = ...) -> None: ...

class Withdraw(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Idle(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Finish(_message.Message):
    __slots__ = ("failure", "accepted", "run", "stopped", "round")
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    failure: str
    accepted: int
    run: str
    stopped: bool
    round: int
    def __init__(self, failure: _Optional[str] = ..., accepted: _Optional[int] = ..., run: _Optional[str] = ..., stopped: bool = ..., round: _Optional[int] = ...) -> None: ...
