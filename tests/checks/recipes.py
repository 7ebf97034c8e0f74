"""Small training runs with the env stacks and actors of TorchRL's own examples and tutorials."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import AddStateIndependentNormalScale, NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs, modules, objectives
from torchrl.collectors import Collector
from torchrl.modules import MLP, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.record import CSVLogger, VideoRecorder

from tests.conftest import need

OBSERVATION, CELLS = ["observation"], [16, 16]


@dataclass
class Setup:
    env: Callable | str
    policy: nn.Module
    train_env: object
    training: Iterator[int]  # trains on, and yields each step to evaluate at
    options: dict = field(default_factory=dict)
    blocking: bool = False  # evaluate, in place of tick


def stack(env, *transforms):
    return envs.TransformedEnv(env, envs.Compose(*transforms))


def sizes(env):
    return env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]


def bounds(env):
    space = env.full_action_spec_unbatched[env.action_key].space
    return {"low": space.low, "high": space.high}


def collect(env, policy, loss, frames=100, rounds=2, first=1, warm_up=0, after=lambda: None):
    """A collector and its loop. Evaluations begin at batch ``first``, and updates after ``warm_up`` batches."""
    total, random_frames = frames * (first - 1 + rounds), frames * warm_up
    env.set_seed(0)  # before the collector's first reset
    collector = Collector(env, policy, frames_per_batch=frames, total_frames=total, init_random_frames=random_frames)
    optimiser = torch.optim.Adam(loss.parameters(), 1e-3)

    def training():
        for index, batch in enumerate(collector, 1):
            if index > warm_up:
                optimiser.zero_grad()
                sum(value for key, value in loss(batch).items() if key.startswith("loss")).backward()
                optimiser.step()
                after()
                collector.update_policy_weights_()
            if index >= first:
                yield index * frames

    return collector, training()


def ppo_loss(actor, observations):
    return objectives.ClipPPOLoss(actor, ValueOperator(MLP(observations, 1, num_cells=CELLS)))


def dqn_loss(actor, env):
    loss = objectives.DQNLoss(actor, action_space=env.action_spec, delay_value=True)
    return loss, objectives.SoftUpdate(loss, eps=0.95)


def tanh_normal(env, network=None, **options):
    observations, actions = sizes(env)
    network = network or nn.Sequential(MLP(observations, 2 * actions, num_cells=CELLS), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(network, OBSERVATION, ["loc", "scale"]),
        ["loc", "scale"],
        spec=env.action_spec_unbatched,
        distribution_class=TanhNormal,
        distribution_kwargs=bounds(env),
        default_interaction_type=envs.ExplorationType.RANDOM,
        **options,
    )


def ppo_mujoco(name):
    need("mujoco")

    def make_env():
        return stack(
            envs.GymEnv(name),
            envs.VecNorm(OBSERVATION, decay=0.99999, eps=1e-2),
            envs.ClipTransform(OBSERVATION, low=-10, high=10),
            envs.RewardSum(),
            envs.StepCounter(),
            envs.DoubleToFloat(OBSERVATION),
        )

    env = make_env()
    observations, actions = sizes(env)
    means = MLP(observations, actions, num_cells=CELLS, activation_class=nn.Tanh)
    for layer in list(means)[::2]:
        nn.init.orthogonal_(layer.weight)
        nn.init.zeros_(layer.bias)
    network = nn.Sequential(means, AddStateIndependentNormalScale(actions, scale_lb=1e-8))
    actor = tanh_normal(env, network, return_log_prob=True)
    return Setup(make_env, actor, *collect(env, actor, ppo_loss(actor, observations), frames=256, first=4))


def ppo_tutorial():
    need("mujoco")

    def make_env():
        normaliser = envs.ObservationNorm(in_keys=OBSERVATION)
        return stack(envs.GymEnv("InvertedDoublePendulum-v5"), normaliser, envs.DoubleToFloat(), envs.StepCounter())

    env = make_env()
    env.set_seed(0)
    env.transform[0].init_stats(num_iter=300, reduce_dim=0, cat_dim=0)
    actor = tanh_normal(env, return_log_prob=True)
    return Setup(make_env, actor, *collect(env, actor, ppo_loss(actor, sizes(env)[0])))


def vecnorm_v2_defaults():
    need("mujoco")

    def make_env():
        return stack(envs.GymEnv("Hopper-v5"), envs.DoubleToFloat(), envs.VecNormV2(OBSERVATION), envs.RewardSum())

    env = make_env()
    actor = tanh_normal(env, return_log_prob=True)
    return Setup(make_env, actor, *collect(env, actor, ppo_loss(actor, sizes(env)[0]), frames=256, first=4))


def off_policy_env(env):
    return stack(env, envs.InitTracker(), envs.StepCounter(50), envs.DoubleToFloat(), envs.RewardSum())


def action_value(env):
    return ValueOperator(MLP(sum(sizes(env)), 1, num_cells=CELLS), ["action", *OBSERVATION])


def sac():
    need("mujoco")

    def make_env():
        return off_policy_env(envs.SerialEnv(2, envs.EnvCreator(partial(envs.GymEnv, "HalfCheetah-v5"))))

    env = make_env()
    actor = tanh_normal(env)
    loss = objectives.SACLoss(actor, action_value(env))
    targets = objectives.SoftUpdate(loss, eps=0.995)
    return Setup(make_env, actor, *collect(env, actor, loss, frames=60, rounds=4, warm_up=3, after=targets.step))


def td3():
    make_base = partial(envs.GymEnv, "Pendulum-v1")
    env = off_policy_env(envs.ParallelEnv(2, make_base, mp_start_method="fork"))
    spec = env.action_spec_unbatched
    actor = TensorDictSequential(
        TensorDictModule(MLP(*sizes(env), num_cells=CELLS), OBSERVATION, ["param"]),
        modules.TanhModule(["param"], ["action"], spec=spec),
    )
    explorer = TensorDictSequential(actor, modules.AdditiveGaussianModule(spec, sigma_end=1.0, std=0.1))
    loss = objectives.TD3Loss(actor, action_value(env), action_spec=spec)
    targets = objectives.SoftUpdate(loss, eps=0.995)
    run = collect(env, explorer, loss, frames=60, rounds=4, warm_up=3, after=targets.step)
    return Setup(lambda: off_policy_env(make_base()), actor, *run)


def dqn_cartpole():
    def make_env():
        return stack(envs.GymEnv("CartPole-v1"), envs.RewardSum(), envs.StepCounter())

    env = make_env()
    actor = QValueActor(MLP(4, 2, num_cells=CELLS, activation_class=nn.ReLU), spec=env.action_spec)
    greedy = modules.EGreedyModule(env.action_spec, annealing_num_steps=1_000)
    policy = TensorDictSequential(actor, greedy)
    loss, targets = dqn_loss(actor, env)
    return Setup(
        make_env, policy, *collect(env, policy, loss, rounds=3, after=lambda: (targets.step(), greedy.step(100)))
    )


def recurrent_dqn():
    lstm = modules.LSTMModule(input_size=8, hidden_size=8, in_key="embedding", out_key="embedding")

    def make_env():
        return stack(envs.GymEnv("CartPole-v1"), envs.StepCounter(), envs.InitTracker(), lstm.make_tensordict_primer())

    env = make_env()
    actor = TensorDictSequential(
        TensorDictModule(nn.Linear(4, 8), OBSERVATION, ["embedding"]),
        lstm,
        TensorDictModule(MLP(8, 2, num_cells=[16]), ["embedding"], ["action_value"]),
        modules.QValueModule(spec=env.action_spec),
    )
    explorer = TensorDictSequential(actor, modules.EGreedyModule(env.action_spec, eps_init=0.2))
    loss, targets = dqn_loss(actor, env)
    return Setup(make_env, actor, *collect(env, explorer, loss, frames=50, after=targets.step))


class Catch(gym.Env):
    """A paddle under falling balls, in pixels with a fixed border. A catch pays 5, and three misses end it."""

    observation_space = gym.spaces.Box(0, 255, (12, 12, 3), np.uint8)

    def __init__(self):
        self.action_space = gym.spaces.Discrete(3)

    def draw(self):
        screen = np.full((12, 12, 3), 90, np.uint8)
        screen[1:-1, 1:-1] = 0
        screen[10, self.paddle - 1 : self.paddle + 2], screen[self.row, self.column] = (200, 70, 70), 255
        return screen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.paddle, self.row, self.column, self.lives = 5, 1, self.np_random.integers(1, 11), 3
        return self.draw(), {}

    def step(self, action):
        self.paddle, self.row, reward = min(max(self.paddle + int(action) - 1, 2), 9), self.row + 1, 0.0
        if self.row == 10:
            reward = 5.0 * (abs(self.column - self.paddle) <= 1)
            self.row, self.column, self.lives = 1, self.np_random.integers(1, 11), self.lives - int(reward == 0)
        return self.draw(), reward, self.lives == 0, False, {}


def pixel_dqn(normalise):
    def make_env(training=False):
        return stack(
            envs.GymWrapper(Catch(), frame_skip=2, from_pixels=True, categorical_action_encoding=True),
            envs.NoopResetEnv(noops=3, random=True),
            *([envs.SignTransform(["reward"])] if training else []),
            envs.ToTensorImage(),
            envs.GrayScale(),
            envs.CatFrames(N=4, dim=-3),
            envs.RewardSum(),
            envs.StepCounter(4_500),
            *([envs.VecNorm(["pixels"])] if normalise else []),
        )

    env = make_env(training=True)
    network = nn.Sequential(modules.ConvNet(4, num_cells=[4], kernel_sizes=4, strides=2), MLP(100, 3, num_cells=[16]))
    actor = QValueActor(network, in_keys=["pixels"], spec=env.action_spec)
    explorer = TensorDictSequential(actor, modules.EGreedyModule(env.action_spec))
    loss, targets = dqn_loss(actor, env)
    amount = {"frames": 256, "first": 4} if normalise else {"frames": 50}
    return Setup(make_env, actor, *collect(env, explorer, loss, after=targets.step, **amount))


def vmas_envs(scenario):
    """The evaluation env's factory, and a wider training env that also sums rewards."""
    need("vmas")
    make_env = partial(envs.VmasEnv, scenario, continuous_actions=True, max_steps=20, n_agents=3, seed=0)
    env = stack(make_env(num_envs=8), envs.RewardSum([("agents", "reward")], [("agents", "episode_reward")]))
    return partial(make_env, num_envs=3), env


def per_agent(env, outputs, extra_inputs=0, **options):
    inputs = env.observation_spec["agents", "observation"].shape[-1] + extra_inputs
    return modules.MultiAgentMLP(inputs, outputs, 3, depth=1, num_cells=16, **options)


def with_agent_flags(loss):
    """Losses want the done flags in the shape of the reward."""
    loss.set_keys(reward=("agents", "reward"), done=("agents", "done"), terminated=("agents", "terminated"))

    def spread(_, arguments):
        after = arguments[0]["next"]
        for key in ("done", "terminated"):
            after["agents", key] = after[key][..., None].expand_as(after["agents", "reward"])

    loss.register_forward_pre_hook(spread)
    return loss


def multi_agent_ppo(scenario, centralized, **options):
    """MAPPO with one shared actor, or IPPO with an actor for each agent."""
    make_env, env = vmas_envs(scenario)
    seen, outputs = [("agents", "observation")], [("agents", "loc"), ("agents", "scale")]
    network = nn.Sequential(per_agent(env, 4, centralized=False, share_params=centralized), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(network, seen, outputs),
        outputs,
        [env.action_key],
        spec=env.full_action_spec_unbatched,
        distribution_class=TanhNormal,
        distribution_kwargs=bounds(env),
        return_log_prob=True,
    )
    values = per_agent(env, 1, centralized=centralized, share_params=True)
    loss = objectives.ClipPPOLoss(actor, ValueOperator(values, seen, [("agents", "state_value")]))
    loss.set_keys(action=env.action_key, value=("agents", "state_value"))
    return Setup(make_env, actor, *collect(env, actor, with_agent_flags(loss), frames=160), options, blocking=True)


def maddpg():
    make_env, env = vmas_envs("simple_spread")
    seen, outputs, value = [("agents", "observation")], [("agents", "param")], ("agents", "state_action_value")
    actor = ProbabilisticActor(
        TensorDictModule(per_agent(env, 2, centralized=False, share_params=False), seen, outputs),
        outputs,
        [env.action_key],
        spec=env.full_action_spec_unbatched,
        distribution_class=modules.TanhDelta,
        distribution_kwargs=bounds(env),
    )
    noise = modules.AdditiveGaussianModule(env.full_action_spec_unbatched, action_key=env.action_key)
    values = per_agent(env, 1, extra_inputs=2, centralized=True, share_params=True)
    loss = objectives.DDPGLoss(actor, ValueOperator(values, [*seen, env.action_key], [value]))
    loss.set_keys(state_action_value=value)
    targets = objectives.SoftUpdate(loss, eps=0.995)
    run = collect(env, TensorDictSequential(actor, noise), with_agent_flags(loss), frames=160, after=targets.step)
    return Setup(make_env, actor, *run, {"mute": ["vmas-generators"]}, blocking=True)


def native_pendulum():
    """Trained by gradients through the simulator, on a batch of starts."""

    def make_env():
        keys = ["th", "thdot"]
        return stack(
            envs.PendulumEnv(),
            envs.UnsqueezeTransform(dim=-1, in_keys=keys, in_keys_inv=keys),
            envs.CatTensors(keys, "observation", del_keys=False),
        )

    env, policy = make_env(), TensorDictModule(MLP(2, 1, num_cells=CELLS), OBSERVATION, ["action"])
    env.set_seed(0)

    def training():
        optimiser = torch.optim.Adam(policy.parameters(), 2e-3)
        for step in (160, 320, 480):
            starts = env.reset(env.gen_params(batch_size=[8]))
            optimiser.zero_grad()
            (-env.rollout(20, policy, tensordict=starts, auto_reset=False)["next", "reward"].mean()).backward()
            optimiser.step()
            yield step

    return Setup(make_env, policy, env, training(), blocking=True)


def filmed():
    need("pygame")

    def make_env(*recorder):
        base = envs.GymEnv("CartPole-v1", from_pixels=bool(recorder), pixels_only=False)
        return stack(base, *recorder, envs.RewardSum(), envs.StepCounter())

    env, logger = make_env(), CSVLogger("run", log_dir="logs", video_format="pt")
    actor = QValueActor(MLP(4, 2, num_cells=CELLS), spec=env.action_spec)
    loss, targets = dqn_loss(actor, env)
    run = collect(env, TensorDictSequential(actor, modules.EGreedyModule(env.action_spec)), loss, after=targets.step)
    return Setup(lambda: make_env(VideoRecorder(logger, "film", in_keys=["pixels"])), actor, *run)


def sampled_tanh_normal():
    def make_env():
        return stack(envs.GymEnv("Pendulum-v1"), envs.StepCounter())

    env = make_env()
    actor = tanh_normal(env, return_log_prob=True)
    return Setup(make_env, actor, *collect(env, actor, ppo_loss(actor, 3)), {"exploration_type": "random"})


class Concentrations(nn.Linear):
    def forward(self, observation):
        return (1 + nn.functional.softplus(super().forward(observation))).chunk(2, -1)


def sampled_beta():
    def make_env():
        return envs.GymWrapper(gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(0), np.float32(1)))

    def beta(alpha, beta):
        return torch.distributions.Independent(torch.distributions.Beta(alpha, beta), 1)

    head = TensorDictModule(Concentrations(3, 2), OBSERVATION, ["alpha", "beta"])
    actor = ProbabilisticActor(head, ["alpha", "beta"], distribution_class=beta, return_log_prob=True)
    return Setup(make_env, actor, *collect(make_env(), actor, ppo_loss(actor, 3)), {"exploration_type": "random"})


RECIPES = {
    "ppo_hopper": partial(ppo_mujoco, "Hopper-v5"),
    "ppo_halfcheetah": partial(ppo_mujoco, "HalfCheetah-v5"),
    "ppo_ant": partial(ppo_mujoco, "Ant-v5"),
    "ppo_humanoid": partial(ppo_mujoco, "Humanoid-v5"),
    "ppo_tutorial": ppo_tutorial,
    "vecnorm_v2_defaults": vecnorm_v2_defaults,
    "sac": sac,
    "td3": td3,
    "dqn_cartpole": dqn_cartpole,
    "recurrent_dqn": recurrent_dqn,
    "pixel_dqn": partial(pixel_dqn, normalise=False),
    "pixel_dqn_with_vecnorm": partial(pixel_dqn, normalise=True),
    "mappo_in_a_process": partial(multi_agent_ppo, "navigation", centralized=True, backend="process"),
    "ippo": partial(multi_agent_ppo, "balance", centralized=False, mute=["vmas-generators"]),
    "maddpg": maddpg,
    "native_pendulum": native_pendulum,
    "filmed": filmed,
    "sampled_tanh_normal": sampled_tanh_normal,
    "sampled_beta": sampled_beta,
}
