"""Hosts for tests: network namespaces on a bridge, with no route out, each with its own name, home and sshd."""

import contextlib
import ctypes
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.server import wait_for

SUBNET = "10.71.0"
ETH_P_ALL, SO_RCVBUFFORCE = 3, 33  # from Linux's headers


def run(*command, **options):
    return subprocess.run(
        [str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


class Lab(contextlib.AbstractContextManager):
    def __init__(self, folder, names):
        self.folder, self.addresses = Path(folder), {name: f"{SUBNET}.{number}" for number, name in enumerate(names, 1)}
        self._prefix, self._namespaces, self._daemons = f"tfrank-{secrets.token_hex(3)}-", [], []
        try:
            self._add_namespace("switch")
            self.ip("switch", "link add bridge up type bridge")
            for name, address in self.addresses.items():
                self._add_namespace(name)
                self.cable(name, "lan", f"{address}/24", "switch", f"port-{name}")
                self.ip("switch", f"link set port-{name} master bridge")
                self.home(name).mkdir()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception):
        for name in self._namespaces:
            wait_for(lambda name=name: not self.kill_all_on(name), timeout_s=30)
            run("ip", "netns", "delete", self._prefix + name)
        for daemon in self._daemons:
            daemon.wait()

    def home(self, name):
        return self.folder / name

    def ip(self, name, words):
        return run("ip", "-n", self._prefix + name, *words.split())

    def cable(self, name, interface, address, other, other_interface, other_address=None):
        self.ip(name, f"link add {interface} up type veth peer name {other_interface} netns {self._prefix}{other}")
        self.ip(name, f"address add {address} dev {interface}")
        self.ip(other, f"link set {other_interface} up")
        if other_address:
            self.ip(other, f"address add {other_address} dev {other_interface}")

    def pids_on(self, name):
        """Only this lab starts processes in its namespaces."""
        return set(map(int, run("ip", "netns", "pids", self._prefix + name).split())) - {os.getpid()}

    def kill_all_on(self, name):
        for pid in (pids := self.pids_on(name)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return pids

    def command_on(self, name, *command, hidden=(), cores=None):
        """As on Debian, the host's own name resolves to 127.0.1.1. It sees the `hidden` folders empty."""
        hosts_file = self.home(name) / "hosts"
        hosts_file.write_text(f"127.0.0.1 localhost\n127.0.1.1 host-{name}\n")
        steps = [["hostname", f"host-{name}"], ["mount", "--bind", hosts_file, "/etc/hosts"]]
        steps += [["mount", "-t", "tmpfs", "none", folder] for folder in hidden]
        steps += [["exec", *(["taskset", "-c", cores] if cores is not None else []), *command]]
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        return ["ip", "netns", "exec", self._prefix + name, "unshare", "--uts", "--mount", "sh", "-c", script]

    def start_on(self, name, *command, env=None, **options):
        with (self.home(name) / "daemons.log").open("a") as log:
            self._daemons.append(
                subprocess.Popen(self.command_on(name, *command, **options), stdout=log, stderr=log, env=env)
            )
        return self._daemons[-1]

    def sockets_on(self, name, *filters):
        return run("ip", "netns", "exec", self._prefix + name, "ss", "-Htn", *filters).splitlines()

    def listeners_on(self, name):
        return {line.split()[3] for line in self.sockets_on(name, "--listening")}

    @contextlib.contextmanager
    def inside(self, name):
        """This thread's new sockets, threads and children are on that host."""
        with open("/proc/thread-self/ns/net") as outside, open(f"/run/netns/{self._prefix}{name}") as host:
            assert ctypes.CDLL(None).setns(host.fileno(), 0) == 0
            try:
                yield
            finally:
                assert ctypes.CDLL(None).setns(outside.fileno(), 0) == 0

    @contextlib.contextmanager
    def cut(self, name):
        """The host's packets vanish, and nobody is told."""
        nft = "ip", "netns", "exec", self._prefix + name, "nft"
        chains = "".join(
            f"chain {way} {{ type filter hook {way} priority 0; policy drop; }}\n" for way in ("input", "output")
        )
        run(*nft, "-f", "-", input=f"table inet cut {{\n{chains}}}\n")
        try:
            yield
        finally:
            run(*nft, "delete", "table", "inet", "cut")

    @contextlib.contextmanager
    def watching(self, name):
        """Yields a list that gets, at the end, the TCP segments through that host's port on the switch.

        Each is its two ports, its sequence number and its payload.
        """
        with contextlib.ExitStack() as stack:
            with self.inside("switch"):
                tap = stack.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM))
                tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 256 << 20)
                tap.bind((f"port-{name}", ETH_P_ALL))
            yield (segments := [])
            with contextlib.suppress(BlockingIOError):
                while packet := tap.recv(1 << 17, socket.MSG_DONTWAIT):
                    if packet[0] == 0x45 and packet[9] == socket.IPPROTO_TCP:  # IPv4, with a header of 20 bytes
                        tcp = packet[20:]
                        segments.append((tcp[:4], int.from_bytes(tcp[4:8]), tcp[4 * (tcp[12] >> 4) :]))

    @property
    def ssh(self):
        """The value for --ssh. Its config has an alias for each host."""
        return f"ssh -F {self.folder / 'ssh_config'}"

    def start_sshd(self, name, environment=None, **options):
        key, config = self.folder / "key", self.home(name) / "sshd_config"
        if not key.exists():
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
            (self.folder / "known_hosts").write_text(f"* {key.with_suffix('.pub').read_text()}")
            aliases = "".join(f"Host {alias}\n HostName {address}\n" for alias, address in self.addresses.items())
            common = f"Host *\n IdentityFile {key}\n UserKnownHostsFile {self.folder / 'known_hosts'}\n"
            (self.folder / "ssh_config").write_text(aliases + common)
            Path("/run/sshd").mkdir(exist_ok=True)
        python_bin = Path(sys.base_prefix) / "bin"
        variables = {
            "HOME": self.home(name),
            "PATH": f"{python_bin}:/usr/local/bin:/usr/bin:/bin",
            **(environment or {}),
        }
        assignments = " ".join(f"{variable}={value}" for variable, value in variables.items())
        config.write_text(
            f"ListenAddress {self.addresses[name]}\nHostKey {key}\nAuthorizedKeysFile {key}.pub\nPidFile none\n"
            f"StrictModes no\nUsePAM yes\nSetEnv {assignments}\n"
        )
        self.start_on(name, "/usr/sbin/sshd", "-D", "-e", "-f", config, **options)
        wait_for(lambda: f"{self.addresses[name]}:22" in self.listeners_on(name), timeout_s=30)

    def _add_namespace(self, name):
        run("ip", "netns", "add", self._prefix + name)
        self._namespaces.append(name)
        self.ip(name, "link set lo up")
