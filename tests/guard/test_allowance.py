"""What a request gives back of a worker's allowance."""

import asyncio

from knowdo.guard.allowance import Allowance, Lease, charge_reply, extend_to
from knowdo.guard.asgi import send_response, while_connected
from knowdo.guard.exchange import HttpResponse, Stream


def test_a_client_that_hangs_up_while_its_stream_is_closed_gives_its_bytes_back_once():
    async def used_afterwards():
        allowance, closing, left, watched = Allowance(10**6), *(asyncio.Event() for _ in range(3))

        async def chunks():
            yield b"data: [DONE]\n\n"

        async def close():
            closing.set()
            await left.wait()
            charge_reply(7)
            extend_to(shadow := asyncio.create_task(asyncio.sleep(0)))
            shadow.add_done_callback(lambda _: watched.set())

        with Lease(allowance) as lease:
            lease.charge(1000)
            response = HttpResponse(200, (), Stream(chunks(), close))
            await while_connected(send_response(response, lambda _: asyncio.sleep(0), 5), closing.wait)
        left.set()
        await watched.wait()
        return allowance.used

    assert asyncio.run(used_afterwards()) == 0
