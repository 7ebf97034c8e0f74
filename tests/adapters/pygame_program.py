"""What test_offscreen.py runs in a fresh interpreter, where pygame is not yet imported and has no dummy driver."""

import gc
import os
import sys
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from torchrl.envs import GymEnv

from rleval_nb import Evaluator
from tests.helpers import PATIENCE, Countdown, linear, wrapped


class Game(Countdown):
    """Written as most home-made pygame envs are. Its reward is the red of a half-transparent sprite on black."""

    def __init__(self):
        import pygame

        super().__init__()
        pygame.init()
        self.screen = pygame.display.set_mode((32, 32))
        sprite = pygame.Surface((8, 8), pygame.SRCALPHA)
        sprite.fill((200, 0, 0, 128))
        self.sprite, self.font = sprite.convert_alpha(), pygame.font.Font(None, 12)

    def step(self, action):
        import pygame

        assert not pygame.event.get() and not pygame.key.get_pressed()[pygame.K_LEFT]
        self.screen.fill("black")
        self.screen.blit(self.sprite, (0, 0))
        self.screen.blit(self.sprite.convert(), (8, 8))
        pygame.display.flip()
        assert pygame.display.get_surface().get_at((9, 9))[:3] == (200, 0, 0)
        return super().step([self.screen.get_at((1, 1)).r])

    def close(self):
        import pygame

        pygame.quit()


def replay(env):
    with Evaluator(env, act=lambda _: 0, num_trajectories=2, max_steps=2) as evaluator:
        result = evaluator.evaluate()
        frames = evaluator.replay(result, 1).frames
    assert len(frames) == 3 and frames.std() > 0
    return result


def play_game():
    with Evaluator(Game, linear(), num_trajectories=2) as evaluator:
        for _ in range(2):
            result = evaluator.evaluate()
            assert np.allclose(result.returns / result.lengths, 100, atol=1)


def minigrid():
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make("MiniGrid-Empty-5x5-v0", render_mode="human"))


def pixels():
    make_env = partial(GymEnv, "Pendulum-v1", from_pixels=True, pixels_only=False)
    with Evaluator(make_env, wrapped(linear()), num_trajectories=1, max_steps=2) as evaluator:
        assert evaluator.evaluate().lengths.tolist() == [2]


def without_a_display():
    """With this driver, any attempt to start the display raises."""
    os.environ["SDL_VIDEODRIVER"] = "none-such"
    finders = list(sys.meta_path)
    with Evaluator(Countdown, linear(), num_trajectories=1) as evaluator:
        evaluator.evaluate()
    assert "pygame" not in sys.modules and sys.meta_path == finders
    replay("CartPole-v1")
    replay("FrozenLake-v1")
    notes = replay(lambda: gym.make("CartPole-v1", render_mode="human")).notes
    assert any("window stays hidden" in note for note in notes)
    replay(minigrid)
    pixels()
    play_game()
    import pygame

    assert not pygame.get_init() and not pygame.display.get_init()


def beside_the_users_window():
    import pygame

    os.environ["SDL_VIDEODRIVER"] = "dummy"
    functions = lambda: (pygame.init, pygame.quit, pygame.display.set_mode, vars(pygame.Surface)["convert"])  # noqa: E731
    before, environment = functions(), dict(os.environ)
    held, opened = threading.Event(), threading.Event()

    class Waiting(Game):
        def step(self, action):
            held.set()
            assert opened.wait(PATIENCE)
            return super().step(action)

    with Evaluator(Waiting, linear(), num_trajectories=1) as evaluator:
        evaluator.trigger_eval()
        assert held.wait(PATIENCE)
        pygame.init()  # in the middle of an evaluation
        (window := pygame.display.set_mode((20, 10))).fill("blue")
        pygame.event.post(pygame.event.Event(pygame.USEREVENT))
        assert pygame.Surface((2, 2)).convert().get_size() == (2, 2)
        opened.set()
        assert abs(evaluator.wait().mean - 200) <= 2
    replay("CartPole-v1")
    replay(lambda: gym.make("CartPole-v1", render_mode="human"))
    pixels()
    gc.collect()  # a TorchRL env closes itself when it is collected
    assert pygame.display.get_surface() is window and window.get_size() == (20, 10)
    assert window.get_at((1, 1)) == pygame.Color("blue") and len(pygame.event.get(pygame.USEREVENT)) == 1
    assert functions() == before and dict(os.environ) == environment


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in (without_a_display, beside_the_users_window):
        part()
        print("passed", part.__name__, flush=True)
