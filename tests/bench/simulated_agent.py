"""Enough of the tunnel protocol to be an idle agent, so that one process can be thousands."""

import asyncio
import asyncio.sslproto
import base64
import json
import os
import struct

OPEN, RESET, PING, PONG, CONTROL, END = 1, 5, 8, 9, 10, 0x80
FEED = b"\x03"
BINARY, CLOSE = 2, 8

# Otherwise each connection has a read buffer of 256 KiB.
asyncio.sslproto.SSLProtocol.max_size = 17 << 10


class SimulatedAgent:
    """Offers the service `name`, opens the feed of its stored calls, and answers pings."""

    async def connect(self, port, context, name, token):
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", port, ssl=context)
        self.writer.write(
            f"GET /v1/tunnel HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            f"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {base64.b64encode(os.urandom(16)).decode()}\r\n"
            f"Sec-WebSocket-Protocol: postern.v1\r\nAuthorization: Bearer {token}\r\n\r\n".encode()
        )
        head = await self.reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 101"), head
        self.frames = self.read_frames()
        self.send_control(type="hello", version="simulated", instance=name, services=[name])
        greeting = json.loads(await self.next_frame(CONTROL))
        assert greeting["type"] == "welcome", greeting
        self.send_control(type="health", service=name, error=None)
        self.send(OPEN, 1, FEED + json.dumps({"source": {"calls": name}, "concurrency": 64}).encode())
        # Its answer shows that the gateway has read the rest.
        self.send(PING, 0, bytes(8))
        await self.next_frame(PONG)
        return self

    def send(self, kind, stream, payload):
        frame = struct.pack(">II", kind << 24 | len(payload), stream) + payload
        length = bytes([0x80 | len(frame)]) if len(frame) < 126 else struct.pack(">BH", 0x80 | 126, len(frame))
        # A mask of zeros leaves the bytes as they are.
        self.writer.write(bytes([0x80 | BINARY]) + length + bytes(4) + frame)

    def send_control(self, **message):
        self.send(CONTROL, 0, json.dumps(message).encode())

    async def read_frames(self):
        while True:
            opcode, length = await self.reader.readexactly(2)
            if length >= 126:
                length = int.from_bytes(await self.reader.readexactly(2 if length == 126 else 8))
            message = await self.reader.readexactly(length)
            assert opcode & 0xF != CLOSE, f"the gateway closed a tunnel: {message[2:]}"
            while message:
                end = 8 + int.from_bytes(message[1:4])
                yield message[0] & ~END, message[8:end]
                message = message[end:]

    async def next_frame(self, wanted):
        async for kind, payload in self.frames:
            assert kind != RESET, f"the gateway ended a feed: {payload}"
            if kind == PING:
                self.send(PONG, 0, payload)
            elif kind == wanted:
                return payload

    async def stay(self):
        await self.next_frame(None)

    def drop(self):
        self.writer.transport.abort()
