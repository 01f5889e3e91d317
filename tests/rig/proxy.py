"""proxy.py PORT: a TCP relay to the rig's sshd, for tests to break.

SIGUSR1 cuts the open connections. SIGUSR2 leaves them open and silent. New ones work, unless a file `down` exists.
If a file `slow` exists, a connection slows down once it has carried a few megabytes, and the relay says so.
"""

import asyncio
import contextlib
import os
import signal
import sys

connections = set()


async def copy(reader, writer):
    carried = 0
    with contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
            carried += len(data)
            if carried > 5 << 20 and os.path.exists("slow"):
                print("slow", flush=True)
                await asyncio.sleep(0.05)
    writer.close()


async def relay(reader, writer):
    if os.path.exists("down"):
        writer.close()
        return
    server_reader, server_writer = await asyncio.open_connection("127.0.0.1", 22)
    both = asyncio.gather(copy(reader, server_writer), copy(server_reader, writer))
    connections.add((both, writer, server_writer))


def disturb(cut):
    for both, *writers in connections:
        both.cancel()
        for writer in writers if cut else ():
            writer.transport.abort()


async def main():
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, disturb, True)
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, disturb, False)
    server = await asyncio.start_server(relay, "127.0.0.1", int(sys.argv[1]))
    print("listening", flush=True)
    await server.serve_forever()


asyncio.run(main())
