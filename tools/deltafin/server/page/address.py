"""Where the page is: said at start-up, and opened in a browser."""

import ipaddress
import os
import socket
import sys
import threading
import webbrowser

from deltafin import console


def announce_page(listener: socket.socket, open_browser: bool) -> None:
    address, port = listener.getsockname()[:2]
    everywhere = ipaddress.ip_address(address).is_unspecified
    host = ("::1" if ":" in address else "127.0.0.1") if everywhere else address
    url = f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
    elsewhere = f" (on another device, this machine's IP address with port {port})" if everywhere else ""
    console.say(f"Chat page: {url}{elsewhere}")
    if open_browser:
        threading.Thread(target=_open, args=(url,), name="browser", daemon=True).start()  # it may wait for the browser


def _open(url: str) -> None:
    """With no desktop, `webbrowser` would give the terminal to a text browser, which cannot run the page."""
    has_desktop = sys.platform == "darwin" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    if not (has_desktop and webbrowser.open(url)):
        console.warn(f"no browser could be started here; open {url} yourself.")
