"""Programs written for TorchRL's Evaluator run after changing the import."""

import csv
import inspect

import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.collectors import Evaluator as TorchRLEvaluator
from torchrl.envs import GymEnv, RewardSum, SerialEnv, StepCounter, TransformedEnv, VecNormV2
from torchrl.modules import MLP, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate
from torchrl.record import CSVLogger, PixelRenderTransform, TensorboardLogger, VideoRecorder
from torchrl.trainers import EvaluatorHook, Trainer

from rleval_nb import Evaluator
from tests.conftest import need
from tests.helpers import Countdown, Gate, Painted, Unknown, linear, torchrl_loop, transformed, wrapped


def fixed_length():
    return transformed(StepCounter(2), RewardSum())


def program(cls):
    seen, trained = [], wrapped(linear(bias=3))
    evaluator = cls(
        fixed_length,
        wrapped(linear()),
        num_trajectories=3,
        max_steps=10,
        frames_per_batch=6,
        collector_cls="Collector",
        collector_kwargs={"storing_device": "cpu"},
        log_prefix="val",
        metrics_fn=lambda batch: {"actions": batch["action"].sum().item()},
        on_result=seen.append,
        busy_policy="queue",
    )
    results = [evaluator.evaluate(), evaluator.evaluate(cls.extract_weights(trained))]
    assert evaluator.trigger_eval(weights_dict={"policy": trained}, step=50)
    results += [evaluator.wait(), evaluator.poll()]
    episodes = evaluator.evaluate_episodes(trained, seed=1)
    evaluator.shutdown()
    assert all(result.pop("val/fps") > 0 for result in results[:3])
    return (
        results,
        [sorted(each.keys()) for each in seen],
        {k: (v.tolist(), v.dtype) for k, v in episodes.exclude("env_index").items()},
    )


def test_the_same_program_gives_the_same_output():
    assert program(Evaluator) == program(TorchRLEvaluator)


def test_every_argument_and_method_is_there():
    public = [name for name in vars(TorchRLEvaluator) if not name.startswith("_")]
    for name in ("__init__", *public):
        theirs, ours = getattr(TorchRLEvaluator, name), getattr(Evaluator, name)
        if callable(theirs):
            their_arguments, our_arguments = (inspect.signature(each).parameters for each in (theirs, ours))
            assert all(our_arguments[key].kind == value.kind for key, value in their_arguments.items())


@pytest.mark.parametrize(
    "option",
    [
        {"episode_sampling": "first_done"},
        {"collector_kwargs": {"postproc": print}},
        {"collector_cls": type("Mine", (), {})},
    ],
)
def test_collector_arguments_that_would_change_the_result_warn(evaluator_for, option):
    with pytest.warns(UserWarning, match=f"{next(iter(option))}.*ignored"):
        evaluator_for(Countdown, linear(), **option)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"busy_policy": "never"}, "Unknown busy_policy 'never'"),
        ({"episode_sampling": "all"}, "Unknown episode_sampling 'all'"),
        ({"backend": "cloud"}, "Unknown backend 'cloud'"),
        ({"policy_factory": print}, "Provide either `policy` or `policy_factory`, not both"),
        ({"policy": None}, "Either `policy` or `policy_factory` must be provided"),
        ({"backend": "process"}, "requires `env` to be a callable"),
    ],
)
@pytest.mark.parametrize("cls", [TorchRLEvaluator, Evaluator], ids=["theirs", "ours"])
def test_a_bad_argument_raises_torchrls_error(cls, options, phrase):
    with pytest.raises(ValueError, match=phrase):
        cls(fixed_length(), **{"policy": wrapped(linear()), "max_steps": 2, **options})


@pytest.mark.parametrize("cls", [TorchRLEvaluator, Evaluator], ids=["theirs", "ours"])
def test_a_call_at_a_bad_time_raises_torchrls_error(cls):
    gate = Gate()
    evaluator = cls(transformed(env=gate.env), wrapped(linear()), num_trajectories=1, max_steps=2, busy_policy="error")
    evaluator.trigger_eval()
    gate.wait_until_entered()
    for call, phrase in (
        (evaluator.trigger_eval, "Evaluation already pending"),
        (evaluator.evaluate_episodes, "cannot run while an async evaluation is pending"),
        (evaluator.state_dict, "requires no pending, queued, or unread"),
        (lambda: evaluator.load_state_dict({}), "cannot be restored while evaluation work is pending"),
    ):
        with pytest.raises(RuntimeError, match=phrase):
            call()
    gate.opened.set(), evaluator.wait(), evaluator.shutdown()


def test_a_missing_ray_raises_torchrls_error_too(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(RuntimeError, match="Ray is required") as raised:
        Evaluator(Countdown, linear(), backend="ray")
    assert isinstance(raised.value, ImportError)


@pytest.mark.parametrize("place", ["thread", "process", "workers"])
def test_any_transform_with_a_dump_method_is_dumped(evaluator_for, tmp_path, place):
    class Diary(Unknown):
        def dump(self, step=None):
            (tmp_path / f"at {step}").touch()

    def make_env():
        return SerialEnv(2, lambda: transformed(Diary())) if place == "workers" else transformed(Diary())

    backend = "process" if place == "process" else "thread"
    evaluator_for(make_env, linear(), num_trajectories=2, backend=backend).evaluate(step=456)
    assert [path.name for path in tmp_path.iterdir()] == ["at 456"]


def test_state_dict_carries_the_counters_and_needs_a_settled_evaluator(evaluator_for):
    gate = Gate()
    evaluator = evaluator_for(gate.env, linear(), num_trajectories=1)
    evaluator.trigger_eval()
    for call in (evaluator.state_dict, lambda: evaluator.load_state_dict({}), evaluator.evaluate_episodes):
        with pytest.raises(RuntimeError, match="pending"):
            call()
    gate.opened.set()
    evaluator.wait()
    resumed = evaluator_for(Countdown, linear(), num_trajectories=1)
    resumed.load_state_dict(evaluator.state_dict())
    assert resumed.evaluate().step == 1
    resumed.load_state_dict({"step_counter": 7})  # as TorchRL writes it
    assert resumed.evaluate().step == 7


def test_extract_weights_is_a_detached_copy():
    policy = wrapped(linear())
    weights = Evaluator.extract_weights(policy)
    assert (weights == TensorDict.from_module(policy)).all() and not weights.requires_grad
    policy.module.bias.data += 1
    assert weights["module", "bias"] == 1


@pytest.mark.parametrize("dump_video", [True, False])
def test_a_video_recorder_is_dumped_at_the_step(evaluator_for, tmp_path, dump_video):
    logger = CSVLogger("run", log_dir=tmp_path, video_format="pt")

    def make_env():
        painted = Painted()
        painted.render_mode = "rgb_array"
        return transformed(
            PixelRenderTransform(as_non_tensor=False), VideoRecorder(logger, "film", skip=1), env=lambda: painted
        )

    evaluator_for(make_env, wrapped(linear()), num_trajectories=2, dump_video=dump_video).evaluate(step=40)
    films = list(tmp_path.rglob("*.pt"))
    assert [path.name for path in films] == ["film_40.pt"] * dump_video
    for path in films:
        assert torch.load(path)[0, :, 0, 0, 0].tolist() == [0, 40, 80, 0, 40, 80, 120]


def test_torchrls_hook_drives_it_in_a_trainer_with_normalisers(evaluator_for, tmp_path):
    def make_env():
        return TransformedEnv(GymEnv("CartPole-v1"), VecNormV2(["observation"]))

    spec = make_env().action_spec
    actor = QValueActor(MLP(4, 2, num_cells=[8]), spec=spec)
    collector = Collector(make_env, actor, frames_per_batch=50, total_frames=200)
    loss = DQNLoss(actor, action_space=spec)
    SoftUpdate(loss, eps=0.9)
    logger = CSVLogger("run", log_dir=tmp_path)
    trainer = Trainer(
        collector=collector,
        total_frames=200,
        frame_skip=1,
        optim_steps_per_batch=2,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), 0.05),
        logger=logger,
        progress_bar=False,
    )
    norm = next(module for module in collector.env.modules() if isinstance(module, VecNormV2))
    never_trained = QValueActor(MLP(4, 2, num_cells=[8]), spec=spec)
    evaluator = evaluator_for(make_env, never_trained, train_env=collector, num_trajectories=3)
    EvaluatorHook(evaluator, every_frames=100, policy="loss_module.value_network").register(trainer)
    trainer.train()
    final = evaluator.run.latest
    assert [result.step for result in evaluator.run.results] == [100, 200]
    assert final.returns.tolist() == torchrl_loop(
        TransformedEnv(GymEnv("CartPole-v1"), norm.frozen_copy()), actor, range(3), 500
    )
    assert rows(tmp_path / "run/scalars/evaluation/reward.csv")[-1] == [200, pytest.approx(final.mean)]


def rows(path):
    return [[float(cell) for cell in row] for row in csv.reader(path.read_text().splitlines())]


def log_two_results(evaluator_for, logger):
    evaluator = evaluator_for(Countdown, linear(), num_trajectories=2, logger=logger, busy_policy="queue")
    evaluator.trigger_eval(step=10), evaluator.trigger_eval(linear(bias=2), step=20), evaluator.tick(999)
    evaluator.wait()


def test_the_csv_logger_gets_each_result_at_its_snapshots_step(evaluator_for, tmp_path):
    log_two_results(evaluator_for, CSVLogger("run", log_dir=tmp_path))
    assert rows(tmp_path / "run/scalars/eval/reward.csv") == [[10, 2.5], [20, 5]]


def test_the_tensorboard_logger_does_too(evaluator_for, tmp_path):
    need("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logger = TensorboardLogger("run", log_dir=str(tmp_path))
    log_two_results(evaluator_for, logger)
    logger.experiment.close()
    events = EventAccumulator(str(tmp_path / "run")).Reload().Scalars("eval/reward")
    assert [(event.step, event.value) for event in events] == [(10, 2.5), (20, 5)]
