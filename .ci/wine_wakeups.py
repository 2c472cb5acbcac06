"""The `sitecustomize` of the Python that runs under Wine: event loops also wake on a timer.

Under Wine 8, an asyncio loop of either kind now and then misses a wake-up from another thread, and
zarr then waits for ever. The work is already in the loop's queue, so any later wake-up runs it.
"""

import asyncio


class WakingPolicy(asyncio.DefaultEventLoopPolicy):
    def new_event_loop(self):
        loop = super().new_event_loop()

        def wake():
            loop.call_later(0.5, wake)

        wake()
        return loop


asyncio.set_event_loop_policy(WakingPolicy())
