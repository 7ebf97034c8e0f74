"""Snapshot.save and Snapshot.load."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from rleval_nb import Snapshot
from tests.helpers import Countdown, frozen_pendulum_returns, gaussian_actor, linear, normalised_pendulum, trained


def test_a_saved_snapshot_has_its_weights_its_statistics_and_its_step(evaluator_for, tmp_path):
    policy, training = gaussian_actor(), trained(normalised_pendulum(decay=0.99))
    options = {"num_trajectories": 2, "max_steps": 20}
    evaluator = evaluator_for(normalised_pendulum, policy, train_env=training, **options)
    evaluator.tick(70)
    path = evaluator.snapshot().save(tmp_path / "new" / "policy.safetensors")
    result = evaluator_for(normalised_pendulum, gaussian_actor(), **options).evaluate(Snapshot.load(str(path)))
    assert result.returns == pytest.approx(frozen_pendulum_returns(training.transform[0], policy, 2, 20), rel=1e-4)
    assert result.step == 70 and list(path.parent.iterdir()) == [path]
    assert all(torch.equal(load_file(path)[f"policy/{name}"], value) for name, value in policy.state_dict().items())


def test_tied_empty_and_half_precision_tensors_come_back(evaluator_for, tmp_path):
    def build(value):
        policy = linear()
        policy.tied = policy.weight
        policy.register_buffer("none", torch.zeros(0, 2))
        policy.register_buffer("turned", (value * torch.arange(6.0)).reshape(2, 3).T)
        for dtype in (torch.bfloat16, torch.bool, torch.complex64):
            policy.register_buffer(str(dtype).replace(".", "_"), torch.tensor(value).to(dtype))
        return policy

    path = evaluator_for(Countdown, build(1)).snapshot().save(tmp_path / "odd")
    Snapshot.load(path).load_into(restored := build(0))
    torch.testing.assert_close(restored.state_dict(), build(1).state_dict())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x01"), "damaged: its checksum"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b'step\\": 7', b'step\\": 8')), "checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4]), "damaged"),
        (lambda path: torch.save(linear().state_dict(), path), "no safetensors file"),
        (lambda path: save_file(linear().state_dict(), path), "no snapshot.*load_file"),
        (lambda path: path.unlink(), "no file"),
    ],
)
def test_a_bad_file_says_why(evaluator_for, tmp_path, spoil, message):
    evaluator = evaluator_for(Countdown, linear())
    evaluator.tick(7)
    spoil(path := evaluator.snapshot().save(tmp_path / "policy.safetensors"))
    with pytest.raises((RuntimeError, FileNotFoundError), match=message):
        Snapshot.load(path)
