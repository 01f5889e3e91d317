"""A stand-in for sshd, within the test's own process, for tests that need no cluster."""

import socket
import threading

import paramiko

from aicrun.remote import protocol


class SshServer:
    """Admits the user `ci` with `user_key`. Every jump leads back here, and every command is an agent with no runs."""

    def __init__(self):
        self.host_key, self.user_key = paramiko.ECDSAKey.generate(), paramiko.ECDSAKey.generate()
        self._listener, self._transports = socket.create_server(("127.0.0.1", 0)), []
        self.port = self._listener.getsockname()[1]
        _in_thread(self._accept)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for transport in self._transports:
            transport.close()

    def _accept(self):
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # it was closed
                return
            _in_thread(self._serve, connection)

    def _serve(self, connection):
        transport, login = paramiko.Transport(connection), _Login(self.user_key)
        self._transports.append(transport)
        transport.add_server_key(self.host_key)
        transport.start_server(threading.Event(), login)
        if (channel := transport.accept(60)) is None:
            return
        if login.jumps:
            self._serve(channel)
        elif login.has_command.wait(60):
            channel.sendall(protocol.MARKER + protocol.frame("ready", protocol.pack(protocol.VERSION)))
            while channel.recv(1 << 16):
                channel.sendall(protocol.frame("result", b"[]"))


class _Login(paramiko.ServerInterface):
    def __init__(self, key):
        self.key, self.jumps, self.has_command = key, False, threading.Event()

    def get_allowed_auths(self, username):
        return "publickey"

    def check_auth_publickey(self, username, key):
        return paramiko.AUTH_SUCCESSFUL if (username, key) == ("ci", self.key) else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, chanid):
        return paramiko.OPEN_SUCCEEDED

    def check_channel_direct_tcpip_request(self, chanid, origin, destination):
        self.jumps = True
        return paramiko.OPEN_SUCCEEDED

    def check_channel_exec_request(self, channel, command):
        self.has_command.set()
        return True


def _in_thread(action, *arguments):
    threading.Thread(target=action, args=arguments, daemon=True).start()
