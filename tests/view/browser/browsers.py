"""Chromium and Firefox as the system has them, kept to loopback."""

import os
import shutil
import socket
from contextlib import contextmanager

from playwright.sync_api import Error

from tests.conftest import unavailable

CHROMIUM_ARGUMENTS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
    # Whatever a page or the browser asks for, only loopback resolves.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Besides Playwright's own, which turn off updates, telemetry, safe browsing and the connectivity check.
FIREFOX_PREFERENCES = {
    "app.normandy.enabled": False,
    "browser.region.network.url": "",
    "browser.topsites.contile.enabled": False,
    "dom.push.connection.enabled": False,
    "extensions.blocklist.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.dns.disabled": True,
    "network.trr.mode": 5,  # no DNS over HTTPS
    "services.settings.server": "data:,#remote-settings-dummy/v1",  # which Firefox knows to mean none
    "ui.primaryPointerCapabilities": 6,  # a mouse, which a headless Firefox would say that it lacks
    # Whatever is left goes to a proxy that refuses it. Firefox reaches loopback without one.
    "network.proxy.type": 1,
    "network.proxy.http": "127.0.0.1",
    "network.proxy.ssl": "127.0.0.1",
    "network.proxy.allow_bypass": False,
    "network.proxy.failover_direct": False,
}


def _find(variable, *names):
    return next(filter(None, map(shutil.which, (os.environ.get(variable, names[0]), *names[1:]))), None)


@contextmanager
def chromium(playwright):
    # The headless shell draws no toolbar, which costs the whole browser two seconds for each window.
    executable = _find("RLEVAL_BROWSER", "chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
    try:
        launched = playwright.chromium.launch(executable_path=executable, args=CHROMIUM_ARGUMENTS)
    except Error:
        unavailable("NO BROWSER: install Chromium, or set RLEVAL_BROWSER to one")
    with launched:
        yield launched


@contextmanager
def firefox(playwright, home):
    """A stock build, which Playwright drives through WebDriver BiDi. Its downloads go to home/downloads."""
    if (executable := _find("RLEVAL_FIREFOX", "firefox-esr", "firefox")) is None:
        unavailable("NO FIREFOX: install it, or set RLEVAL_FIREFOX to one")
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # and never listens, so the port stays ours and refuses
        ports = {f"network.proxy.{kind}_port": proxy.getsockname()[1] for kind in ("http", "ssl")}
        with playwright.firefox.launch(
            channel="moz-firefox",
            executable_path=executable,
            downloads_path=home / "downloads",
            firefox_user_prefs=FIREFOX_PREFERENCES | ports,
            # Without this variable, a release build ignores the preference for the settings server.
            env={**os.environ, "HOME": str(home), "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"},
        ) as launched:
            try:
                launched.new_context().close()
            except Error as error:
                unavailable(f"This Playwright cannot drive this Firefox (see constraints.txt): {error.message}")
            yield launched
