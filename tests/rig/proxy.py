"""A TCP proxy in front of a server, which a test can make fail as real proxies do."""

import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

from tests.rig.ports import HOST, free_port


class _Link:
    """One client's connection, and the proxy's own to the server."""

    def __init__(self, client, server, silent):
        self.client, self.server, self.silent = client, server, silent
        self.rate = None

    def copy(self, source, destination):
        with suppress(OSError):
            while data := source.recv(2048 if self.rate else 65536):
                if self.rate:
                    time.sleep(len(data) / self.rate)
                if not self.silent:
                    destination.sendall(data)
        # A stuck proxy does not pass on the end of a connection either.
        if not self.silent:
            self.cut()

    def cut(self):
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Forwards a loopback port to the server in `url`: `with Proxy(redis_server.url) as proxy: proxy.silence()`.

    `proxy.url` is `url` with the proxy's port, so a proxy can stand in for a broker in `Setup`.
    """

    def __init__(self, url):
        parts = urlsplit(url)
        self.port = free_port()
        self.name = f"proxy:{self.port}"
        login, at, _ = parts.netloc.rpartition("@")
        self.url = url.replace(parts.netloc, f"{login}{at}{HOST}:{self.port}", 1)
        self._links, self._lock = [], threading.Lock()
        self._silences_new = False
        self.most_open = 0
        self.redirect(url)

    @property
    def celeryconfig(self):
        return {"url": self.url, "host_url": self.url, "hostname": HOST, "port": self.port}

    def __enter__(self):
        self._listener = socket.create_server((HOST, self.port), backlog=socket.SOMAXCONN)
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()
        return self

    def __exit__(self, *failure):
        self.teardown()

    def silence(self, *, new=False):
        """Open connections still acknowledge packets, but pass nothing on, for good. Later ones work, unless `new`."""
        with self._lock:
            self._silences_new = new
            for link in self._links:
                link.silent = True

    def restore(self):
        """Let new connections work again after `silence(new=True)`."""
        self._silences_new = False

    def throttle(self, *, bytes_per_second):
        """Slow the open connections down."""
        with self._lock:
            for link in self._links:
                link.rate = bytes_per_second

    def cut(self):
        """Close every open connection, at both ends."""
        with self._lock:
            for link in self._links:
                link.cut()

    def redirect(self, url):
        """Send new connections to another server."""
        parts = urlsplit(url)
        self._target = (parts.hostname, parts.port)

    def teardown(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._accepting.join(5)
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._forward(self._listener.accept()[0])

    def _forward(self, client):
        try:
            server = socket.create_connection(self._target)
        except OSError:
            client.close()
            return
        with self._lock:
            link = _Link(client, server, self._silences_new)
            self._links.append(link)
            self.most_open = max(self.most_open, len(self._links))
        threading.Thread(target=self._serve, args=(link,), daemon=True).start()

    def _serve(self, link):
        for end in (link.client, link.server):
            with suppress(OSError):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        answers = threading.Thread(target=link.copy, args=(link.server, link.client), daemon=True)
        answers.start()
        link.copy(link.client, link.server)
        answers.join()
        with self._lock:
            self._links.remove(link)
        link.client.close()
        link.server.close()
