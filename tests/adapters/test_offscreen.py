"""pygame's display belongs to the main thread."""

import importlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np

from rleval_nb.adapters.imports import once_imported
from tests.conftest import need
from tests.helpers import Countdown


def test_envs_draw_without_a_display_and_leave_the_users_window_alone():
    need("av"), need("pygame"), need("minigrid")
    environment = {name: value for name, value in os.environ.items() if name != "SDL_VIDEODRIVER"}
    command = [sys.executable, "-m", "tests.adapters.pygame_program"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.stdout.endswith("passed without_a_display\npassed beside_the_users_window\n"), done.stderr


def test_an_import_by_another_thread_is_noticed_and_one_after_the_block_is_not(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    for name in ("in_time", "too_late"):
        (tmp_path / f"{name}.py").write_text(f"value = {name!r}")
    with once_imported("in_time", lambda m: seen.append(m.value)), once_imported("too_late", seen.append):
        (thread := threading.Thread(target=importlib.import_module, args=("in_time",))).start()
        thread.join()
    importlib.import_module("too_late")
    del sys.modules["in_time"], sys.modules["too_late"]
    assert seen == ["in_time"]


class Keys(Countdown):
    """Earns 1 for each key that it posts to itself, and 10 for its timer's one event."""

    def reset(self, **options):
        import pygame

        self.pygame = pygame
        pygame.init(), pygame.display.set_mode((8, 8)), pygame.event.clear()
        pygame.time.set_timer(pygame.USEREVENT, 1, loops=1)
        pygame.time.wait(20)
        assert pygame.get_init() and pygame.time.get_ticks() >= 20 and pygame.key.get_mods() == 0
        return super().reset(**options)

    def step(self, action):
        pygame, (observation, _, *rest) = self.pygame, super().step(action)
        pygame.event.post(pygame.event.Event(pygame.KEYDOWN, key=pygame.K_w))
        keys = pygame.event.get(pygame.KEYDOWN)
        return observation, len(keys) + 10.0 * (pygame.event.poll().type == pygame.USEREVENT), *rest


def test_an_env_gets_the_events_that_it_posts_itself(evaluate):
    need("pygame")
    assert evaluate(Keys, act=lambda _: np.ones(1, np.float32), num_trajectories=2).returns.tolist() == [12, 13]
