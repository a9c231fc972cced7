import math

import pytest

from rankpulse.agent.progress.finiteness import FinitenessTracker
from rankpulse.agent.progress.steps import MAX_BUFFERED, MAX_METRICS, Steps, StepSource
from rankpulse.agent.stacks import phases
from rankpulse.agent.transport.outbox import Outbox
from rankpulse.agent.transport.outcomes import Receipt


class Optimizer:
    param_groups = ()


def test_the_buffer_is_bounded_and_counts_what_it_drops():
    steps = Steps()
    for step in range(2 * MAX_BUFFERED + 5):
        steps.record(step, {"loss": 1.0})
        if step == MAX_BUFFERED + 2:
            steps.unsent()

    assert steps.unsent()[0]["step"] == steps.dropped == MAX_BUFFERED + 5


def test_metric_names_are_limited():
    steps = Steps()
    steps.record(1, {f"metric{number}": 1.0 for number in range(500)})

    assert len(steps.unsent()[0]["metrics"]) == MAX_METRICS - 1
    assert "64 names" in str(steps.problems)


def test_a_job_with_two_optimizers_counts_one_step_for_both():
    steps, optimizers = Steps(), [Optimizer(), Optimizer()]
    for optimizer in optimizers * 50:
        steps.record_optimizer_step(optimizer)

    assert steps.current == 50


def test_parts_of_a_report_are_repeated_until_confirmed():
    steps = Steps()
    outbox = Outbox(steps, 0)
    steps.record(1, {"loss": 1.0})

    def send(wants=None):
        report = outbox.report({}, identity={"rank": 0})
        if wants is not None:
            outbox.take_receipt(Receipt(outbox.process, report["clock"], wants, None, 1.0))
        return "identity" in report, len(report["steps"])

    assert [send(), send([]), send(["identity"]), send([]), send([])] == [
        (True, 1),
        (True, 1),
        (False, 0),
        (True, 0),
        (False, 0),
    ]


def test_the_optimizer_counts_on_when_a_framework_stops():
    steps, optimizer = Steps(), Optimizer()
    steps.defer_to(StepSource.TRAINER)
    steps.record_counted(700, {})
    for _ in range(50):
        steps.record_optimizer_step(optimizer)
    assert steps.current == 750

    steps.record_counted(751, {})
    steps.record_optimizer_step(optimizer)
    assert steps.current == 751


@pytest.mark.parametrize(
    ("scaled", "overflows", "first_bad"), [(False, 1, 1), (True, 16, None), (True, 30, 1)]
)
def test_a_loss_scalers_routine_overflows_are_ignored(scaled, overflows, first_bad):
    finiteness = FinitenessTracker()
    finiteness.loss_is_scaled = scaled
    for step, norm in enumerate([1.0, *[float("inf")] * overflows, 1.0] * 3):
        finiteness.note("grad_norm", step, norm, now=0)

    assert finiteness.payload["grad_norm"].get("first_bad") == first_bad


@pytest.mark.parametrize(
    ("stack", "phase"),
    [
        ([("t.py", "save_pretrained")], "checkpoint save"),
        ([("t.py", "main"), ("torch/serialization.py", "save")], "checkpoint save"),
        ([("megatron/core/dist_checkpointing/serialization.py", "load")], "checkpoint load"),
        (
            [("trainer.py", "evaluate"), ("torch/utils/data/dataloader.py", "__next__")],
            "evaluation",
        ),
        (
            [("torch/utils/data/dataloader.py", "__next__"), ("torch/serialization.py", "load")],
            "data loading",
        ),
        ([("torch/_dynamo/convert_frame.py", "_compile")], "compilation"),
        ([("torch/_dynamo/eval_frame.py", "compile_wrapper"), ("re.py", "_compile")], None),
        ([("t.py", "load_shard")], None),
        ([("t.py", "load_model_and_train"), ("t.py", "read")], None),
        ([("t.py", "load_model_and_train"), ("t.py", "save_checkpoint")], "checkpoint save"),
        ([("t.py", "load_model"), ("torch/utils/data/dataloader.py", "__next__")], "data loading"),
        ([("t.py", "load_weights_from_hub")], "checkpoint load"),
        ([("t.py", "save_for_backward"), ("PIL/Image.py", "save")], None),
    ],
)
def test_a_phase_is_recognised_from_the_stack(stack, phase):
    assert phases.recognise(stack) == phase


def test_once_training_has_begun_a_bare_load_reads_data():
    load = ("torch/serialization.py", "load")

    assert phases.recognise([("t.py", "load_shard"), load]) == "checkpoint load"
    assert phases.recognise([("t.py", "load_shard"), load], training=True) == "data loading"
    assert phases.recognise([("t.py", "load_ckpt"), load], training=True) == "checkpoint load"


def test_a_function_in_which_steps_are_taken_is_no_phase(monkeypatch):
    monkeypatch.setattr(phases, "_training_loop", set())
    phases.note_training_loop([("t.py", "resume_from_checkpoint")])

    assert phases.recognise([("t.py", "resume_from_checkpoint"), ("t.py", "read")]) is None


@pytest.mark.parametrize(
    ("norms", "expected"),
    [
        ([math.inf, *[1.0] * 19], {"first_bad": 0, "value": "Infinity"}),
        ([math.inf, *[1.0] * 20], {"first_bad": 0, "value": "Infinity", "over": True}),
        ([math.inf, *[1.0] * 20, math.inf], {"first_bad": 21, "value": "Infinity"}),
        ([math.inf, 1.0, math.nan, math.nan], {"first_bad": 2, "value": "NaN"}),
        ([math.inf, math.nan], {"first_bad": 0, "value": "Infinity"}),
    ],
)
def test_a_run_of_bad_values_ends_and_hides_no_later_one(norms, expected):
    finiteness = FinitenessTracker()
    for step, norm in enumerate(norms):
        finiteness.note("grad_norm", step, norm, now=step)

    assert finiteness.payload["grad_norm"] == {"through": len(norms) - 1, **expected}


@pytest.mark.parametrize(
    ("numbers", "skipped"),
    [([1, 2, 3, 4, 6, 7], 5), ([10, 20, 30, 40, 50], None), ([1, 2, 3, 4, 500, 501], None)],
)
def test_a_step_number_that_is_left_out_is_a_skipped_step(numbers, skipped):
    steps = Steps()
    for number in numbers:
        steps.record(number, {})

    assert steps.skips.payload.get("skipped_step") == skipped


def test_an_optimizer_that_has_taken_over_gets_the_plain_names():
    def optimizer(rate):
        made = Optimizer()
        made.param_groups = [{"lr": rate, "params": [made]}]
        return made

    steps, first, second = Steps(), optimizer(0.5), optimizer(0.25)
    for each in [first] * 2 + [second] * 1100:
        steps.record_optimizer_step(each)

    rates = [{k: v for k, v in record[2].items() if "lr" in k} for record in steps._fresh]
    assert [rates[n] for n in (1, 100, -1)] == [{"lr": 0.5}, {"lr_2": 0.25}, {"lr": 0.25}]
